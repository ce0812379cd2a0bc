# The survey's benchmark on Digit-10: four sets of digits, as <domain>/<class>/ folders.
base: survey-cifar100
data: {source: folders, path: data/digit-10, domains: true, image_size: 28, augmentation: {padding: 2, flip: false}}
tasks: {domains: [mnist, emnist, usps, svhn]}
federation: {sites: 15, participation: 0.4, dirichlet: 0.1}
training: {rounds: 60, lr: 0.001}
by_method:
  joint: {training: {rounds: 240}}

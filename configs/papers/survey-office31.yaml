# The survey's benchmark on Office-31.
base: survey-cifar100
method: {replay_views: 0, synthesis: {doublings: 4, batch_size: 64}}
data: {source: folders, path: data/office-31, domains: true, image_size: 300, augmentation: {padding: 32}}
tasks: {domains: [amazon, webcam, dslr]}
federation: {sites: 10, participation: 0.4}
model: {name: resnet18-imagenet}
training: {rounds: 60, batch_size: 32}
by_method:
  joint: {training: {rounds: 180}}

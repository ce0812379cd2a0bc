# The survey's benchmark (its Table XI) on CIFAR-100. It needs a GPU.
# Add data.download=true the first time, or data.path=FILE.npz.
method: {name: can, buffer_size: 300}
data: {source: cifar100, path: data, image_size: 32, calibration: 0, separate_copies: false}
tasks: {count: 10}
federation: {sites: 20, participation: 0.5, dirichlet: 1, secure_sums: false, defence: none}
model: {name: resnet18}
training: {rounds: 100, epochs: 20, batch_size: 64, lr: 0.01, schedule: constant}
report: {last_rounds: 10}
by_method:
  joint: {training: {rounds: 1000}}
  fedcil: {model: {name: acgan}}

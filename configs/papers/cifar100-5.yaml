# The paper's main experiment: CIFAR-100 in 5 tasks. It needs a GPU.
# Add data.download=true the first time, or data.path=FILE.npz.
method: {name: can, buffer_size: 1250}
data: {source: cifar100, path: data, image_size: 32, calibration: 0, separate_copies: false}
tasks: {count: 5}
federation: {sites: 5, dirichlet: 0.5, weighting: uniform, secure_sums: false, defence: none}
model: {name: resnet18}
training: {rounds: 100, epochs: 2, batch_size: 128}
by_method:
  joint: {training: {rounds: 500}}
  ewc: {training: {weight_decay: 0}}

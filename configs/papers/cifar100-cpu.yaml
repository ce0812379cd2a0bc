# All of CIFAR-100 at 32×32 in 5 tasks, with our additions to CAN, in about an hour of one core.
# Add data.download=true the first time, or data.path=FILE.npz.
base: cifar100-mini
method:
  buffer_size: 1250
  synthesis: {rounds: 12, batch_size: 128}
data:
  image_size: 32
  classes: null
  calibration: 0
  augmentation: {padding: 4}
tasks: {count: 5}
model: {name: cnn6}
training: {rounds: 16, epochs: 1}
by_method:
  joint: {training: {rounds: 80}}
  lwf: {method: {distillation_weight: 6}}

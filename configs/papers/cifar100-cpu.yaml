# All of CIFAR-100 at 32×32 in 5 tasks, with our additions to CAN, in under an hour of one core with bfloat16.
# Add data.download=true the first time, or data.path=FILE.npz.
base: cifar100-mini
method:
  buffer_size: 1250
  replay_batch_size: 64
  alpha_current: 1.5
  synthesis: {warmup_rounds: 1, rounds: 12, steps: 15, batch_size: 128}
data:
  image_size: 32
  classes: null
  calibration: 0
  augmentation: {padding: 2, brightness: 0}
tasks: {count: 5}
model: {name: resnet7}
training: {rounds: 24, epochs: 1, batch_size: 128, lr: 0.05, muon_lr: 0.15, later_lr: 0.6}
by_method:
  joint: {training: {rounds: 120}}
  can-plus: {method: {cosine: true, shrinkage: 0.05}}
  lwf: {method: {distillation_weight: 6}}
  target: {method: {distillation_weight: 2}}

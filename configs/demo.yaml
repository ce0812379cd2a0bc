# scikit-learn's handwritten digits, two at a time. It needs no download.
method:
  name: can
  buffer_size: 200
  gap_weight: 0.33
  bn_weight: 0.5
  bn_momentum: 0
  feature_weight: 1
  head_weight: 0.5
  synthesis: {lr: 0.01, code_scale: 0.2, code_lr: 0.1, width: 32, warmup_rounds: 1, rounds: 7, steps: 20, batch_size: 64, reference_steps: 10}
data:
  source: digits
  image_size: 16
  mean: [0.3, 0.3, 0.3]
  std: [0.35, 0.35, 0.35]
  augmentation: {padding: 1, flip: false, brightness: 0.1}
tasks: {count: 5}
federation: {sites: 3, dirichlet: 1}
model: {name: cnn}
training: {rounds: 8, epochs: 2, batch_size: 32, logit_adjustment: true}

# What the four protocols share. Each task is a folder, which benchmarks.baselines writes.
data:
  mean: [0.1307, 0.1307, 0.1307]
  std: [0.3081, 0.3081, 0.3081]
  domains: true
  calibration: 0
  separate_copies: false
  augmentation: {padding: 0, flip: false, brightness: 0}
federation: {sites: 5, dirichlet: null, secure_sums: false, defence: none}
training: {batch_size: 64, schedule: constant, precision: float32, threads: 1}
report: {html: false}

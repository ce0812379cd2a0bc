# scikit-learn's handwritten digits, two at a time. It needs no download.
base: folders
method:
  experts: true
  buffer_size: 200
  head_margin: 0.6
  synthesis: {width: 32, warmup_rounds: 1, rounds: 6, steps: 20}
data:
  source: digits
  image_size: 8
  calibration: 0
  mean: [0.3, 0.3, 0.3]
  std: [0.35, 0.35, 0.35]
  augmentation: {padding: 1, shifted: 1, flip: false, brightness: 0.1}
tasks: {count: 5}
federation: {sites: 3, dirichlet: 1, secure_sums: false, defence: none}
model: {name: cnn}
# Work this small gains nothing from more threads, and on a busy machine they wait for each other.
training: {rounds: 8, batch_size: 32, threads: 1}
by_method:
  joint: {training: {rounds: 40}}

# The CPU benchmark for domains: Office-Caltech-10 at 16×16, a domain for each task.
# Add data.path=FOLDER, which holds amazon/, caltech/, webcam/ and dslr/.
base: cifar100-mini
method:
  buffer_size: 60
  synthesis: {warmup_rounds: 1, rounds: 4}
data:
  source: folders
  path: data/office-caltech-10
  domains: true
  test_share: 0.3
  classes: null
  mean: [0.65, 0.65, 0.65]
  std: [0.3, 0.3, 0.3]
tasks: {domains: [amazon, caltech, webcam, dslr]}
federation: {sites: 4, dirichlet: 1}
training: {rounds: 10, epochs: 2, batch_size: 32}
by_method:
  joint: {training: {rounds: 40}}
  cfed: {method: {public_size: 120}}
  mfcl: {method: {synthesis: {steps: 100}}}
  ewc: {method: {penalty_weight: 50000}}

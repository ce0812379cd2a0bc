title: CAN, Table 1
note: The paper does not give its baselines' schedule, so every method here has CAN's.
base: cifar100-5
seeds: [0, 1, 2]
figures: [final_accuracy, forgetting]
methods:
  Vanilla: {method.name: finetune}
  FedEWC: {method.name: ewc}
  FedWeIT: {method.name: fedweit}
  FedLwF: {method.name: lwf}
  TARGET: {method.name: target, method.buffer_size: 2560}
  LANDER: {method.name: lander, method.buffer_size: 1250}
  DDDR: {method.name: dddr, method.buffer_size: 1250}
  CAN: {method.name: can, method.buffer_size: 1250}
settings:
  5 tasks, IID: {tasks.count: 5, federation.dirichlet: null}
  5 tasks, β 1: {tasks.count: 5, federation.dirichlet: 1}
  5 tasks, β 0.5: {tasks.count: 5, federation.dirichlet: 0.5}
  5 tasks, β 0.1: {tasks.count: 5, federation.dirichlet: 0.1}
  10 tasks, IID: {tasks.count: 10, federation.dirichlet: null}
  10 tasks, β 1: {tasks.count: 10, federation.dirichlet: 1}
  10 tasks, β 0.5: {tasks.count: 10, federation.dirichlet: 0.5}
  10 tasks, β 0.1: {tasks.count: 10, federation.dirichlet: 0.1}
published:
  final_accuracy:
    Vanilla: [16.12, 16.33, 15.49, 15.69, 7.83, 8.45, 7.64, 8.04]
    FedEWC: [16.51, 16.06, 16.86, 17.69, 8.01, 8.84, 8.04, 7.61]
    FedWeIT: [28.45, 28.56, 24.57, null, 20.39, 19.68, 15.45, null]
    FedLwF: [30.61, 30.94, 27.59, 35.95, 23.27, 21.16, 17.98, 18.39]
    TARGET: [36.31, 34.89, 33.33, 28.32, 24.76, 22.85, 20.71, 19.25]
    LANDER: [45.92, 44.51, 41.63, 37.94, 31.29, 31.07, 26.93, 21.95]
    DDDR: [46.50, 45.20, 43.04, 39.06, null, null, null, null]
    CAN: [48.16, 45.93, 42.16, 39.88, 34.41, 32.59, 28.06, 23.60]
  forgetting:
    CAN: [33.26, 34.61, 36.14, 32.21, 32.52, 32.93, 33.42, 26.11]

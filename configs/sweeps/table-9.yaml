title: CAN, Table 9
base: cifar100-5
seeds: [0, 1, 2]
methods:
  LANDER 500: {method.name: lander, method.buffer_size: 500}
  LANDER 750: {method.name: lander, method.buffer_size: 750}
  LANDER 1000: {method.name: lander, method.buffer_size: 1000}
  LANDER 1250: {method.name: lander, method.buffer_size: 1250}
  DDDR 500: {method.name: dddr, method.buffer_size: 500}
  DDDR 750: {method.name: dddr, method.buffer_size: 750}
  DDDR 1000: {method.name: dddr, method.buffer_size: 1000}
  DDDR 1250: {method.name: dddr, method.buffer_size: 1250}
  CAN 500: {method.name: can, method.buffer_size: 500}
  CAN 750: {method.name: can, method.buffer_size: 750}
  CAN 1000: {method.name: can, method.buffer_size: 1000}
  CAN 1250: {method.name: can, method.buffer_size: 1250}
settings:
  IID: {federation.dirichlet: null}
  β 1: {federation.dirichlet: 1}
  β 0.5: {federation.dirichlet: 0.5}
  β 0.1: {federation.dirichlet: 0.1}
published:
  final_accuracy:
    LANDER 500: [36.99, 36.41, 35.63, 33.34]
    LANDER 1250: [45.92, 44.51, 41.63, 37.94]
    DDDR 500: [44.21, 41.82, 40.06, 36.93]
    DDDR 1250: [46.50, 45.20, 43.04, 39.06]
    CAN 500: [44.92, 43.64, 41.04, 35.38]
    CAN 750: [46.15, 43.15, 41.56, 37.14]
    CAN 1000: [46.16, 44.82, 42.35, 38.91]
    CAN 1250: [48.16, 45.93, 42.16, 39.88]

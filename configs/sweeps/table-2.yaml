title: CAN, Table 2
base: imagenet100
figures: overall_accuracy
methods:
  Vanilla: {method.name: finetune}
  FedLwF: {method.name: lwf}
  TARGET: {method.name: target}
  LANDER: {method.name: lander}
  CAN: {method.name: can}
settings:
  β 0.5: {federation.dirichlet: 0.5}
  β 0.1: {federation.dirichlet: 0.1}
published:
  overall_accuracy:
    LANDER: [[null, 40.40, 31.30, 23.92, 17.48], null]
    CAN: [[null, 50.15, 40.87, 32.70, 26.52], [null, 40.90, 31.00, 23.30, 17.50]]

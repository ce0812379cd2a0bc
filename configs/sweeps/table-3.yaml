title: CAN, Table 3
note: For CAN 500 after tasks 2 to 5 the paper has 38.40, 34.05, 30.55 and 21.75; we have not confirmed its skew.
base: cifar100-5
seeds: [0, 1, 2]
figures: first_task_accuracy
methods:
  TARGET 2560: {method.name: target, method.buffer_size: 2560}
  LANDER 500: {method.name: lander, method.buffer_size: 500}
  CAN 500: {method.name: can, method.buffer_size: 500}

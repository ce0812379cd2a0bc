# CIFAR-100 in 10 tasks, as in the paper. It needs a GPU.
base: cifar100-5
tasks: {count: 10}
by_method:
  joint: {training: {rounds: 1000}}

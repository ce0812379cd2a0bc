# The survey's benchmark on CIFAR-10.
base: survey-cifar100
data: {source: cifar10, path: data}
tasks: {count: 5}
federation: {participation: 0.4, dirichlet: 0.1}
training: {rounds: 80}
by_method:
  joint: {training: {rounds: 400}}

title: CAN, buffers on Tiny-ImageNet
base: tiny-imagenet
seeds: [0, 1, 2]
methods:
  TARGET: {method.name: target}
  LANDER: {method.name: lander}
  CAN: {method.name: can}
settings:
  buffer 2500: {method.buffer_size: 2500}
  buffer 5000: {method.buffer_size: 5000}
  buffer 10000: {method.buffer_size: 10000}

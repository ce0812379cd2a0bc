# Permuted MNIST under one head.
base: common.yaml
data: {image_size: 28}
model: {name: "networks.py:perceptron"}
training: {rounds: 5, epochs: 3, lr: 0.05, weight_decay: 0}
by_method:
  finetune: {training: {lr: 0.005}}
  ewc: {method: {penalty_weight: 10000}}

# MNIST in five tasks of two digits, which come in another order at each site.
base: common.yaml
data: {image_size: 16, site_folders: true}
model: {name: "networks.py:convolutional"}
training: {rounds: 4, epochs: 8, batch_size: 32, lr: 0.01}
by_method:
  finetune: {method: {cross_entropy: all}}
  fedcil: {method: {gan_width: 64, consolidation_steps: 80, adam_lr: 0.002}}

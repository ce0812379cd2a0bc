# Permuted MNIST with a head for each task.
base: ewc.yaml
by_method:
  finetune: {training: {lr: 0.05}}
  fot: {training: {lr: 0.03}}

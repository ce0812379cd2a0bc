# The survey's benchmark on Tiny-ImageNet, which it scores by top-10 accuracy.
base: survey-cifar100
data: {source: folders, path: data/tiny-imagenet-200, image_size: 64, augmentation: {padding: 8}}
federation: {participation: 0.6, dirichlet: 10}
model: {name: resnet18-imagenet}
training: {batch_size: 128, lr: 0.001}
report: {top_k: 10}
by_method:
  fedcil: {model: {name: acgan}}

# Tiny-ImageNet in 5 tasks. It needs a GPU. Add data.path=FOLDER, the unpacked tiny-imagenet-200.
base: cifar100-5
method: {buffer_size: 2500}
data:
  source: folders
  path: data/tiny-imagenet-200
  image_size: 64
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  augmentation: {padding: 8}
model: {name: resnet18-imagenet}
training: {schedule: steps}
by_method:
  target:
    method:
      label_weight: 0.1
      bn_weight: 0.1
      student_temperature: 5
      synthesis: {rounds: 200, steps: 50, lr: 2e-4, meta_update: reptile}

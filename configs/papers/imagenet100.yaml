# ImageNet-100 in 5 tasks. It needs a GPU, and 20 GB of disk for the decoded images. Add data.path=FOLDER.
base: tiny-imagenet
method:
  replay_views: 0
  synthesis: {doublings: 4, batch_size: 128}
data:
  source: folders
  path: data/imagenet100
  image_size: 224
  augmentation: {padding: 28}
federation: {deadline: 14400}

# A start for your own images, in train/<class>/ and optionally test/<class>/.
# In simulation add data.path=FOLDER. Deployed sites each name their own folder.
base: cifar100-mini
method:
  buffer_size: 500
  synthesis: {width: 64, warmup_rounds: 4, rounds: 16}
data:
  source: folders
  path: null
  image_size: 32
  classes: null
  augmentation: {padding: 4}
tasks: {count: 1}
federation: {sites: 3}
model: {name: resnet18}
training: {rounds: 30}

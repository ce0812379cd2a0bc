# Your own images under patch filters: nothing pretrained, and no training. See docs/methods/gaussian-head.md.
base: folders
method: {name: closed-form, mirror: true, cosine: true}  # It mirrors only with data.augmentation.flip=true.
model: {name: patches}

# Your own images under DINOv2, with no training. It needs the extra `pretrained`.
# The server downloads 88 MB from huggingface.co once, unless model.weights names a file.
base: folders
method: {name: closed-form, descriptor: features, cosine: true}
data: {image_size: 224}
model: {name: hf/facebook/dinov2-small}

# Your own images under a pretrained network, with no training. It needs the extra `pretrained`.
# The server downloads the weights from huggingface.co once, unless model.weights names a file.
base: folders
method: {name: closed-form, cosine: true}
data: {image_size: 128}
model: {name: timm/resnet18.a1_in1k, input_size: 128}

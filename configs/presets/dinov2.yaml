# Your own images under DINOv2, with no training. Start here.
# The server downloads 88 MB from huggingface.co once, unless model.weights names a copy.
base: folders
method: {name: closed-form, descriptor: features, cosine: true}
data: {image_size: 224}
model: {name: hf/facebook/dinov2-small}
by_model:
  hf/facebook/dinov2-small:  # With several layers, fewer pixels do. Each picture is scaled once.
    method: {descriptor: layers, shrinkage: auto}
    data: {image_size: 168}
    model: {input_size: 168}
if_private:  # Noise grows with the number of features, and no image is set aside to choose a shrinkage.
  method: {descriptor: features, shrinkage: 0.05}

# Your own images under DINOv2-base and SigLIP 2 side by side: the most accurate preset, at ten times the work of `dinov2`.
# The server downloads 1.8 GB from huggingface.co once, unless model.weights names a copy.
base: folders
method: {name: closed-form, descriptor: layers, shrinkage: auto, cosine: true}
data: {image_size: 224}
model: {name: hf/facebook/dinov2-base+hf/google/siglip2-base-patch16-224}
if_private:  # Noise grows with the number of features, and no image is set aside to choose a shrinkage.
  method: {descriptor: features, shrinkage: 0.05}

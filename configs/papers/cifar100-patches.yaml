# All of CIFAR-100 in 5 tasks on a CPU, with nothing pretrained and no image kept. See docs/methods/gaussian-head.md.
# Add data.download=true the first time, or data.path=FILE.npz.
base: cifar100-5
method: {name: closed-form, mirror: true, cosine: true, shrinkage: 0.003}
model: {name: patches}

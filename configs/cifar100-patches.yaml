# All of CIFAR-100 in 5 tasks on a CPU, with nothing pretrained and no image kept. See docs/patches.md.
# Add data.download=true the first time, or data.path=FILE.npz.
method: {name: closed-form, mirror: true, cosine: true, shrinkage: 0.003}
data: {source: cifar100, path: data, image_size: 32}
tasks: {count: 5}
federation: {sites: 5, dirichlet: 0.5}
model: {name: patches}

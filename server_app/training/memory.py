"""What a run needs of memory: to refuse one that the machine cannot hold, to share out a GPU, and to advise on a lack.

A refusal rests on lower bounds, so a run that would fit is never refused, and one that passes may still not fit.
"""

import re
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from can_flower.config import Settings
from can_flower.data.resources import format_bytes, memory_limit
from can_flower.data.tasks import Cell
from can_flower.errors import OUT_OF_MEMORY, InputError
from can_flower.head import gaussian
from can_flower.head.triangles import triangle_size
from can_flower.messages.envelope import SiteInfo
from can_flower.methods.table import method_of
from can_flower.models.backbones import FROM_SCRATCH, Backbone
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import Descriptor, DescriptorOptions, described_width
from can_flower.training.compute import Compute
from server_app.settings.reading import as_layer

PROBED_SIDE = 32
CONTEXT_BYTES, INFERENCE_BYTES = 2**30, 2**31
"""Allowances for what CUDA and its libraries take in each process, and for a batch of inference."""
BATCH_SIZES = ("training.batch_size", "method.replay_batch_size", "method.synthesis.batch_size")
"""``resume`` may lower them. They change what is learnt, but otherwise the run might have to start again."""


def require_memory(settings: Settings, model: Classifier, *, images: int = 0, tasks: int = 1) -> None:
    """Refuse a run whose head or training batch cannot fit in memory.

    ``images`` is the most that one site on this machine trains on in a task, which caps its batches.
    """
    limit, learns = memory_limit(), _backbone_learns(settings, model)
    with torch.random.fork_rng(devices=[]):
        width = head_width(settings, model) if settings.method.get("head") == "gaussian" else 0
        batch = min(images, settings.training.batch_size)
        training = batch * training_bytes(settings) if batch and learns else 0
    beyond = f"and the limit of this machine's memory is {format_bytes(limit)}"
    if (head := head_bytes(width, drift=learns and tasks > 1)) > limit:
        remedy = "Set method.random_features to fewer, or choose a narrower model.name"
        raise InputError(
            f"A Gaussian head on {width:,} features needs at least {format_bytes(head)}, {beyond}. {remedy}."
        )
    if training > limit:
        raise InputError(
            f"Training {settings.model.name} on {batch} images at once, at data.image_size={settings.data.image_size}, "
            f"needs at least {format_bytes(training)}, {beyond}. Lower data.image_size or training.batch_size."
        )


def most_images(sites: Iterable[SiteInfo], tasks: Sequence[Sequence[Cell]]) -> int:
    """Return the most images that one of the sites has for one of the tasks."""
    held = [site.domains or {"": site.counts} for site in sites]
    totals = (sum(site.get(domain, {}).get(name, 0) for domain, name in cells) for site in held for cells in tasks)
    return max(totals, default=0)


def head_width(settings: Settings, model: Classifier) -> int:
    """Return how many features the Gaussian head has, without building a projection that may itself be too large."""
    options = DescriptorOptions.pick(settings.method)
    backbone, size = cast(Backbone, model.backbone), settings.data.image_size
    own = described_width(backbone, options.descriptor)
    patches = Descriptor(backbone, DescriptorOptions(patches=options.patches), size).width - backbone.width
    return (options.random_features or own) + patches


def head_bytes(width: int, *, drift: bool) -> int:
    """Return the least that the server needs to solve a Gaussian head.

    It holds the second moment, the scatter and its stored copy, and solves in a square of two triangles.
    To follow a backbone that learns through several tasks, it holds six squares in float64 and four triangles.
    """
    triangle = triangle_size(width) * gaussian.moment_type("second", width).itemsize
    return 6 * 8 * width**2 + 4 * triangle if drift else 5 * triangle


def training_bytes(settings: Settings) -> int:
    """Return the main memory that a built-in network keeps of one image for the backward pass, from a small probe."""
    compute = Compute.choose(settings.training)
    if settings.model.name not in FROM_SCRATCH or compute.device.type != "cpu" or settings.training.compile:
        return 0
    images = torch.zeros(2, 3, PROBED_SIDE, PROBED_SIDE)  # BatchNorm needs two where a map is one place.
    kept = _kept_for_backward(FROM_SCRATCH[settings.model.name](PROBED_SIDE), images)
    numbers = sum(each.numel() for each in kept if each.ndim == 4) * settings.data.image_size**2 // (2 * PROBED_SIDE**2)
    return numbers * (2 if compute.bfloat16 else 4)


def site_gpu_bytes(settings: Settings, model: Classifier) -> int:
    """Return a generous guess at what a site's process takes of a GPU.

    It has six copies of the weights (gradients, momenta, a teacher and flat buffers among them), its images, and in
    float32 the maps of three batches: a real one, a replayed one, and as much again for the backward pass.
    """
    side, mode, maps = settings.data.image_size, model.training, 0
    if _backbone_learns(settings, model):
        image = torch.zeros(1, 3, side, side, device=model.head.weight.device)
        maps = sum(each.nbytes for each in _kept_for_backward(model.eval().backbone, image))
        model.train(mode)
    weights = sum(each.nbytes for each in model.state_dict().values())
    working = max(INFERENCE_BYTES, 3 * settings.training.batch_size * maps)
    return CONTEXT_BYTES + 6 * weights + settings.data.resident_megabytes * 2**20 + working


def shortage_advice(settings: Settings, error: BaseException) -> str | None:
    """Say which settings to lower, if the error is a lack of memory."""
    if isinstance(error, InputError) or not OUT_OF_MEMORY.search(repr(error)):
        return None
    values, on_a_gpu = as_layer(settings), re.search("CUDA|CUBLAS|CUDNN", str(error))
    if not (on_a_gpu or method_of(settings).round):  # No batch size then has any effect.
        return "There is too little memory. Free some, and then resume. With --runtime in-process, sites take turns."
    keys = (*BATCH_SIZES, "data.resident_megabytes") if on_a_gpu else BATCH_SIZES
    listed = " or ".join(f"{key} (now {values[key]})" for key in keys if values.get(key))
    return f"There is too little memory. Give resume a lower {listed}. With --runtime in-process, sites take turns."


def lowered_batch_sizes(before: Settings, after: Settings) -> list[str]:
    """Return the keys of the batch sizes that are lower now. A replay batch of 0 means the real batch's size."""
    old, new = as_layer(before), as_layer(after)
    return [key for key in BATCH_SIZES if key in old and 0 < new.get(key, 0) < old[key]]


def _backbone_learns(settings: Settings, model: Classifier) -> bool:
    has_rounds = method_of(settings).round is not None
    return has_rounds and any(each.requires_grad for each in model.backbone.parameters())


def _kept_for_backward(network: nn.Module, images: Tensor) -> list[Tensor]:
    weights, kept = {each.data_ptr() for each in network.parameters()}, {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            kept[tensor.data_ptr(), tensor.ndim] = tensor
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(images)
    return list(kept.values())

"""Finding the test data's real images in messages."""

import json
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from can_flower.messages import decode
from tests import support

SIDE = 8
NUMBERS = 3 * SIDE * SIDE


def patterns(images):
    """Each image's noise as a unit vector. It outlasts any scaling by channel, and no two real images share it."""
    centred = images - images.mean((2, 3), keepdim=True)
    return functional.normalize(functional.normalize(centred.flatten(2), dim=2).flatten(1))


@cache
def real_patterns():
    """Of every window that a shift by a pixel or a flip can bring to an image's middle."""
    content = support.arrays()
    images = torch.from_numpy(np.concatenate([content["x_train"], content["x_test"]])).movedim(3, 1).float()
    windows = torch.cat([images, images.flip(3)]).unfold(2, SIDE - 2, 1).unfold(3, SIDE - 2, 1)
    return patterns(windows.movedim(1, 3).flatten(0, 2))


def has_real_image(tensor):
    """Whether a tensor of any shape is a series of images, in either layout, of which one is real."""
    if not tensor.numel() or tensor.numel() % NUMBERS:
        return False
    first, last = tensor.float().reshape(-1, 3, SIDE, SIDE), tensor.float().reshape(-1, SIDE, SIDE, 3)
    middles = torch.cat([first, last.movedim(3, 1)])[:, :, 1:-1, 1:-1]
    # By chance, a correlation of 108 numbers deviates by 0.1.
    return bool((patterns(middles) @ real_patterns().T).abs_().amax(1).gt(0.8).any())


def leaks_in(traffic):
    """The names of the tensors that have a real image, and of the values in a message with room for one."""
    payloads = [decode(message.content)[0] for message in traffic]
    # An image as JSON has at least 576 characters. A simulated site's words on its layout are measured apart.
    layouts = [{"understood": payload.values.get("understood")} for payload in payloads]
    others = [{name: each for name, each in payload.values.items() if name != "understood"} for payload in payloads]
    names = {name for each in [*layouts, *others] if len(json.dumps([*each.values()])) >= 400 for name in each}
    for bundle in {bundle for payload in payloads for bundle in payload.bundles.values()}:
        names |= {name for name, tensor in bundle.tensors().items() if has_real_image(tensor)}
    return names

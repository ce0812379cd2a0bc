"""Made-up lesions, each in a few near-equal shots."""

import numpy as np
from PIL import Image


def scene(seed, size=16):
    """A smooth picture that is like no other."""
    coarse = np.random.default_rng(seed).integers(40, 216, (4, 4, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))


def lesions(count, shots=4):
    """Yield the lesion's number, the shot's, its label and its pixels. The label says nothing of the picture."""
    random = np.random.default_rng(0)
    for lesion in range(count):
        for shot in range(shots):
            top, left = random.integers(2, size=2)
            pixels = scene(lesion, 33)[top : top + 32, left : left + 32] * random.uniform(0.95, 1.05)
            pixels += random.normal(0, 4, pixels.shape)
            yield lesion, shot, ("benign", "malignant")[lesion % 2], pixels.clip(0, 255).astype(np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)

"""What a user would write with all pictures in one place: transformers' own processor, then a logistic regression."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import AutoImageProcessor, AutoModel

NETWORK = "facebook/dinov2-small"
BATCH_SIZE = 16


@torch.no_grad()
def features_and_labels(folder: Path) -> tuple[np.ndarray, list[str]]:
    processor, network = AutoImageProcessor.from_pretrained(NETWORK), AutoModel.from_pretrained(NETWORK)
    files, features = sorted(folder.glob("*/*")), []
    for start in range(0, len(files), BATCH_SIZE):
        pictures = [Image.open(file).convert("RGB") for file in files[start : start + BATCH_SIZE]]
        features.append(network(**processor(pictures, return_tensors="pt")).pooler_output.clone())
    return torch.cat(features).numpy(), [file.parent.name for file in files]


if __name__ == "__main__":
    train, test = (features_and_labels(Path(sys.argv[1], split)) for split in ("train", "test"))
    print(f"{100 * LogisticRegression(max_iter=1000).fit(*train).score(*test):.1f}%")

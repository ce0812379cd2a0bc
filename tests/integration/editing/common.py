"""Small runs to mend, and ways to compare them."""

import torch

from can_flower.storage.model_file import read_model

CLOSED = ("method.name=closed-form", "method.descriptor=features", "method.minimum_count=1")


def content(run):
    """Every file of a run, but for the lock."""
    files = (path for path in run.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in files}


def head(run):
    """Each class's weights and bias."""
    description, weights = read_model(run / "model.safetensors")
    rows = torch.cat([weights["head.weight"], weights["head.bias"][:, None]], dim=1)
    return dict(zip(description["classes"], rows, strict=True))


def assert_same_head(run, other):
    ours, theirs = head(run), head(other)
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * max(row[:-1].abs().max() for row in ours.values()))


def flip(path, position=None):
    """Change one bit. The file is replaced, since ``undo/`` may share it."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.unlink()
    path.write_bytes(data)

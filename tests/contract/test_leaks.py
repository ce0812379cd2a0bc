"""The contract's search for real images finds them when a method does send them."""

import pytest
import torch

from can_flower.messages import Bundle, Payload
from client_app.learners.base import Learner
from server_app.methods import Method
from tests import support
from tests.support.grids import Recording
from tests.support.leaks import leaks_in

DISGUISES = {
    "pixels": lambda pixels, batch: pixels,
    "one alone": lambda pixels, batch: pixels[0],
    "one long vector": lambda pixels, batch: pixels.flatten(),
    "scaled by channel": lambda pixels, batch: pixels * torch.tensor([1, 0.1, 5]) + torch.tensor([900, -7, 0]),
    "negatives": lambda pixels, batch: 255 - pixels,
    "mirrored": lambda pixels, batch: pixels.flip(2),
    "shifted": lambda pixels, batch: pixels.roll((1, -1), (1, 2)),
    "noisy": lambda pixels, batch: pixels + 5 * torch.randn(pixels.shape),
    "one among noise": lambda pixels, batch: torch.cat([torch.randn(9, 8, 8, 3), pixels[:1]]),
    "a training batch in half precision": lambda pixels, batch: batch.images.half(),
}


class Leaking(Learner):
    def train(self):
        pixels, batch = self.data.read(slice(4)), next(self.batches())
        tensors = {name: disguise(pixels, batch).clone() for name, disguise in DISGUISES.items()}
        return super().train() | Payload(bundles={"extra": Bundle.of(tensors | {"noise": torch.randn(9, 3, 8, 8)})})


class Telling(Learner):
    def train(self):
        return super().train() | Payload({"a list": self.data.read(slice(1)).tolist()})


LEAKING, TELLING = (Method(learner=f"{__name__}:{name}") for name in ("Leaking", "Telling"))


@pytest.mark.parametrize(("method", "found"), [("LEAKING", {*DISGUISES}), ("TELLING", {"a list", "examples", "loss"})])
def test_a_method_that_sends_its_images_is_caught_in_every_disguise(config, tmp_path, method, found):
    grid, brief = Recording(), ("tasks.classes=[[red,green]]", "training.rounds=1", "training.epochs=1")

    support.train(config, tmp_path, f"method.name={__name__}:{method}", *brief, grid=grid)

    assert leaks_in(grid.traffic) == found

"""The contract's search for real images finds them when a method does send them."""

import pytest
import torch

from can_flower.errors import ResumableError
from can_flower.messages import Bundle, Payload
from can_flower.messages.exchange import Expected
from can_flower.messages.training import Train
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
BRIEF = ("tasks.classes=[[red,green]]", "training.rounds=1", "training.epochs=1")


def disguised(learner):
    pixels, batch = learner.data.read(slice(4)), next(learner.batches())
    tensors = {name: disguise(pixels, batch).clone() for name, disguise in DISGUISES.items()}
    return tensors | {"noise": torch.randn(9, 3, 8, 8)}


class LeakyRound(Train):
    """Declares room for the images."""

    combine = None

    def layout(self):
        return dict.fromkeys([*DISGUISES, "noise"], Expected((range(10**5),)))


class Leaking(Learner):
    def round_answer(self):
        return {name: each.flatten().float() for name, each in disguised(self).items()}


class Smuggling(Learner):
    def train(self):
        return super().train() | Payload(bundles={"extra": Bundle.of(disguised(self))})


class Telling(Learner):
    def train(self):
        return super().train() | Payload({"a list": self.data.read(slice(1)).tolist()})


LEAKING = Method(learner=Leaking, round=LeakyRound)
SMUGGLING, TELLING = Method(learner=Smuggling), Method(learner=Telling)


def test_a_method_that_sends_its_images_is_caught_in_every_disguise(config, tmp_path):
    grid = Recording()

    support.train(config, tmp_path, f"method.name={__name__}:LEAKING", *BRIEF, grid=grid)

    assert leaks_in(grid.traffic) == {*DISGUISES}


@pytest.mark.parametrize(("method", "name"), [("SMUGGLING", "extra"), ("TELLING", "a list")])
def test_what_a_round_does_not_declare_stays_at_the_site(config, tmp_path, method, name):
    grid = Recording()

    with pytest.raises(ResumableError, match=f"holds '{name}', which is not declared"):
        support.train(config, tmp_path, f"method.name={__name__}:{method}", *BRIEF, grid=grid)

    assert not leaks_in(message for message in grid.traffic if message.has_content())

"""North's state after one private run on red and green, at ε = 8 and with secure sums. Its key guards nothing."""

import shutil

import pytest

from can_flower.data.marks import hashes_of
from can_flower.errors import RefusalError
from client_app.guard import masks, peers
from client_app.guard.account import Account
from tests import support

KEYS = {
    "north": "2ba1531134d8bd7ee1d44fdfa71b62065e1035f0dbefa6557c952156d41a8251",
    "south": "52cc32f15f2a29b75292f59e33e394724047978f05cda5de927ae8c75291cd59",
    "west": "1dcf324459265aa421b29ec1ab9f7847b5d8d67d699dc3e320a7c40636710c62",
}


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(support.ROOT / "tests/stored/trust-state-1", tmp_path / "state")


def test_a_stored_site_keeps_its_key_and_its_peers(state):
    assert masks.public_key(state) == KEYS["north"]
    peers.require_pinned(state, {site: KEYS[site] for site in ("south", "west")})
    with pytest.raises(RefusalError, match="masking key of west has changed"):
        peers.require_pinned(state, {"west": "11" * 32})


def test_a_stored_account_knows_what_each_image_has_cost(state):
    """ε = 8 needs a deviation of 0.60 sensitivities, which costs 1 / 0.60²."""
    account = Account(state / "privacy")
    (release,) = account.releases.values()
    images = [support.pictures(name, 8, seed=ord("n"))[0] for name in ("red", "blue")]

    assert account.spent_on_images(hashes_of(images), release.reading) == pytest.approx([1 / 0.6**2, 0], rel=1e-3)
    assert account.most_spent_on_a_class(release, []) == pytest.approx(1 / 0.6**2, rel=1e-3)
    assert account.answers.get(release.answer).tensors()["counts"].shape == (2,)

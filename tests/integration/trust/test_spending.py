"""results.json never says less than the sites' accounts do."""

import pytest

from can_flower.errors import FederationError, InputError
from can_flower.privacy import noise
from client_app.guard.account import Account
from server_app.editing import classes
from server_app.editing.edits import undo
from server_app.runs.verification import verify
from tests import support
from tests.support.trust import DEPLOYED, Sites, renyi_epsilon

PRIVATE = ("method.name=closed-form", "method.random_features=8", "privacy.epsilon=1")
ONCE, TWICE, THRICE = (renyi_epsilon(4.045 * (1.25 / uses) ** 0.5, 1e-5) for uses in (1, 2, 3))
"""The ε of so many releases at ε = 1, which are 1, 1.46 and 1.81."""


@pytest.fixture
def sites(config, tmp_path):
    sites = Sites(tmp_path, ["north"])
    deployed = (*DEPLOYED[:2], "federation.sites=1", "tasks.classes=[[red,green]]")
    support.train(config, tmp_path / "run", *PRIVATE, *deployed, grid=sites)
    return sites


def charged(sites):
    """The most that north's account holds for one image."""
    account = Account(sites.root / "north/state/privacy")
    spent = (account.spent_on_images(account.images_of(name), each.reading) for name, each in account.releases.items())
    return noise.epsilon_of(max(each.max(initial=0) for each in spent), 1e-5)


def stated(run):
    return support.results(run)["privacy"]["epsilon"]


def extend(sites, *names):
    support.extend(sites.root / "run", f"tasks.classes=[[{','.join(names)}]]", grid=sites)


def test_an_undone_stage_stays_paid_for(sites):
    run = sites.root / "run"
    for before, after in ((ONCE, ONCE), (ONCE, TWICE), (TWICE, THRICE)):
        assert stated(run) == pytest.approx(charged(sites))
        assert charged(sites) == pytest.approx(before, rel=2e-3)
        extend(sites, "blue")
        assert stated(run) == pytest.approx(charged(sites))
        assert charged(sites) == pytest.approx(after, rel=2e-3)
        undo(run)
    verify(run)

    extend(sites, "pink")
    assert stated(run) == pytest.approx(THRICE, rel=2e-3)


def test_another_class_after_undo_costs_no_more(sites):
    extend(sites, "red", "blue")
    undo(sites.root / "run")
    extend(sites, "pink")

    assert stated(sites.root / "run") == 1
    assert charged(sites) == pytest.approx(1)


def test_a_failed_stage_and_a_new_name_hide_no_cost(sites):
    run = sites.root / "run"
    sites.lose = lambda envelope: envelope["exchange"]
    with pytest.raises(FederationError):
        extend(sites, "red", "blue")
    undo(run)
    sites.lose = lambda envelope: False
    extend(sites, "blue")
    classes.rename(run, "blue", "navy")

    assert stated(run) == pytest.approx(charged(sites))
    assert charged(sites) == pytest.approx(TWICE, rel=2e-3)


def test_a_resume_costs_nothing(sites):
    sites.lose = lambda envelope: envelope["exchange"]
    with pytest.raises(FederationError):
        extend(sites, "blue")
    sites.lose = lambda envelope: False
    support.resume(sites.root / "run", grid=sites)

    assert stated(sites.root / "run") == 1
    assert charged(sites) == pytest.approx(1)


def test_a_stage_whose_manifest_is_damaged_counts_for_every_class(sites):
    extend(sites, "blue")
    (sites.root / "run/manifest.json").unlink()
    (sites.root / "run/manifest.json").write_text("{")
    undo(sites.root / "run")
    extend(sites, "blue")

    assert stated(sites.root / "run") == pytest.approx(charged(sites))
    assert charged(sites) == pytest.approx(TWICE, rel=2e-3)


def test_a_partitioned_class_that_is_dropped_is_not_paid_for_again(config, tmp_path):
    support.train(config, tmp_path / "run", *PRIVATE)
    classes.drop(tmp_path / "run", "red")

    with pytest.raises(InputError, match="no site has images of it"):
        support.extend(tmp_path / "run", "tasks.classes=[[red]]")

    assert stated(tmp_path / "run") == 1

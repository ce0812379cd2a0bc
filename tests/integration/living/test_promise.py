"""After ``extend``, the model is that of a new run on all that was ever learnt, less what was erased and what waits."""

from itertools import count
from random import Random

import pytest

from server_app.editing.edits import undo
from server_app.editing.withdrawal import withdraw
from server_app.runs.directory import RunDirectory
from server_app.runs.verification import verify
from tests.support.grids import SITES, Killed
from tests.support.living import World, change_at_random

PLAIN = "federation.secure_sums=false"
HISTORIES = {"masked": ("deployed",), "plain": ("deployed", PLAIN), "folders": ("folders",), "shared": ("shared",)}
CHANGES_BETWEEN_EXTENDS = 4


def server_dies(world, random):
    """After a site has done the work of some message."""
    messages, last = count(), random.randrange(40)

    def fault(site):
        if next(messages) == last:
            raise Killed

    world.extend_through(fault)


def site_dies(world, random):
    """It has done the work of a message, and perhaps written its ledger, but the reply never comes."""
    messages, last, victim = count(), random.randrange(14), random.choice(SITES)
    world.extend_through(lambda site: site == victim and next(messages) == last)
    world.extend()


def site_is_away(world, random):
    world.extend(sites=sorted(random.sample(SITES, 2)))
    world.extend()


def site_leaves_and_returns(world, random):
    site = random.choice(SITES)
    if world.kind == "deployed":
        world.leave(site)
        world.extend()
        assert set(world.waiting()) >= {each for each in world.pictures if each.site == site}
        world.come_back(site)
    else:
        withdraw(world.run, site, world.backbone)
    world.pictures = [each for each in world.pictures if each.site != site or each.path.exists()]
    world.extend()


def extend_is_undone(world, random):
    stages = len(RunDirectory.open(world.run).manifest.stages)
    world.extend()
    run = RunDirectory.open(world.run)
    if run.undoable and len(run.manifest.stages) > stages:
        undo(world.run)
    world.extend()


def nothing_happens(world, random):
    world.extend()


EVENTS = {
    "deployed": [server_dies, site_dies, server_dies, site_is_away, site_leaves_and_returns, extend_is_undone],
    "folders": [*[nothing_happens] * 3, site_leaves_and_returns, extend_is_undone],
    "shared": [*[nothing_happens] * 4, extend_is_undone],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("history", HISTORIES)
def test_any_history_gives_the_model_of_one_new_run(tmp_path, history, seed):
    random = Random(f"{history} {seed}")
    world = World(tmp_path, *HISTORIES[history]).fill(14, ["red", "green", "blue"])
    world.train()

    for event in random.sample(EVENTS[world.kind], len(EVENTS[world.kind])):
        for _ in range(CHANGES_BETWEEN_EXTENDS):
            change_at_random(world, random)
        event(world, random)
        world.assert_promise()

    world.extend("method.minimum_count=1")
    taken_out = world.waiting()  # To hide erasures. They come back with new pictures of their class.
    for site, name in sorted({(each.site, each.name) for each in taken_out}):
        world.add(site, name, 1)
    world.extend("method.minimum_count=1")
    world.assert_has()
    world.assert_predicts_as_a_new_run()
    verify(world.run)

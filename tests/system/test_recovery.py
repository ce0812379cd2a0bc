"""A run under `serve` and `join` on loopback, through lost responses, a restart, and a second host with one kit."""

import shutil

import pytest

from benchmarks.faults import SITES, trial
from benchmarks.federation import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recovery")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with trial(tmp_path_factory.mktemp("hosts")) as run:
        yield run


def test_no_round_misses_a_site_whose_response_is_lost_or_that_restarts(run):
    for fault in run.faults().values():
        run.seconds_with(fault)

    assert len(run.proxy.lost) == 4
    assert run.rounds() == [SITES] * len(run.rounds())


def test_a_host_whose_place_is_taken_does_not_take_it_back(run):
    federation = run.federation
    shutil.copytree(federation.root / "south/images", federation.root / "twin/images")
    shutil.copytree(federation.kit("south"), federation.kit("twin"))
    federation.start_site("twin")

    assert federation.processes["south", "join"].wait(200) == 2
    assert "taken this one's place" in federation.call("south", "join", code=2)
    run.seconds_with(lambda: None)
    wait_for(lambda: run.rounds()[-1] == SITES, "a round with the later host")
    assert federation.processes["twin", "join"].poll() is None

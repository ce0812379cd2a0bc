"""Faults in a real federation with TLS, each host in its own network namespace."""

import os
import time

import numpy as np
import pytest

from benchmarks.federation import Federation, wait_for
from tests import support

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("faults"),
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

SITES = ["north", "south", "west"]
COMMON = "data.source=folders data.path=null data.image_size=32 federation.wait=200 federation.deadline=200"


def class_images():
    if path := os.environ.get("CAN_FLOWER_CIFAR100"):
        with np.load(path) as data:
            images, labels, names = data["x_train"], data["y_train"], data["class_names"]
        return {str(names[label]): images[labels == label][:48] for label in range(4)}
    return {name: support.pictures(name, 48, size=32) for name in list(support.COLOURS)[:4]}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts"), isolated=True) as federation:
        federation.set_up(SITES, strangers=["stranger"])
        for name, images in class_images().items():
            for site, share in zip(SITES, np.array_split(images, 3), strict=True):
                support.write_class(federation.root / site / "data/train" / name, share)
        for site in SITES:
            federation.start_site(site)
        yield federation


@pytest.fixture
def federation(hosts, request):
    hosts.out = hosts.root / request.node.name
    hosts.variables["RUN"] = str(hosts.out)
    for log in ("run", "resume"):
        (hosts.root / f"server/{log}.log").write_text("")
    return hosts


def test_a_node_with_an_unknown_key_is_refused(federation):
    assert federation.start("stranger", "supernode").wait(120) != 0
    assert "activat" in federation.log("stranger", "supernode").lower()


def test_resnet18_gets_through_two_tasks_with_synthesis(federation, config):
    overrides = f"{COMMON} model.name=resnet18 tasks.count=2 training.rounds=1"
    federation.call("server", "run", CONFIG=str(config), OVERRIDES=overrides)

    results = support.results(federation.out)
    assert results["status"] == "finished", federation.log("server", "run")
    assert [line["sites"] for line in support.rounds(federation.out)] == [SITES, SITES]
    # 11.2 million weights of 4 bytes, from 3 sites in 2 rounds.
    assert results["bytes_by_phase"]["rounds"]["up"] > 44e6 * 3 * 2
    assert set(results["experts"][1].values()) <= set(SITES)


def test_a_killed_site_and_a_cut_off_site_both_come_back(federation, config):
    def last_sites():
        return support.rounds(federation.out)[-1]["sites"]

    overrides = f"{COMMON} tasks.count=1 training.rounds=12".replace("deadline=200", "deadline=40")
    run = federation.start("server", "run", CONFIG=str(config), OVERRIDES=overrides)
    wait_for(lambda: support.rounds(federation.out), "the first round")
    federation.kill("north", "supernode")
    federation.kill("north", "worker")
    federation.start_site("north")
    wait_for(lambda: last_sites() == ["south", "west"], "a round without north")
    wait_for(lambda: last_sites() == SITES, "north's return")

    federation.ip("west", "link set dev wire down")
    wait_for(lambda: last_sites() == ["north", "south"], "a round without west")
    federation.ip("west", "link set dev wire up")
    wait_for(lambda: last_sites() == SITES, "west's return")
    run.wait(900)

    log = federation.log("server", "run")
    assert support.results(federation.out)["status"] == "finished", log
    assert "west: no reply within 40 s" in log
    assert "north is back" in log


def test_the_server_and_then_the_superlink_are_killed(federation, config):
    overrides = f"{COMMON} tasks.count=2 training.rounds=2 method.synthesis.steps=60 method.adaptive_budgets=false"
    overrides += " method.experts=false data.holdout=0"
    run = federation.start("server", "run", CONFIG=str(config), OVERRIDES=overrides)
    wait_for(lambda: federation.checkpoint() == (0, 2), "the first synthesis")
    time.sleep(1)
    for process in federation.server_processes():
        process.kill()
    assert federation.checkpoint() == (0, 2)

    resumed = federation.start("server", "resume")
    wait_for(lambda: federation.checkpoint() == (1, 1), "a round of the second task")
    federation.kill("server", "superlink")
    run.kill(), resumed.kill()
    federation.start_link()
    federation.call("server", "resume")

    assert support.results(federation.out)["status"] == "finished", federation.log("server", "resume")
    assert [(line["task"], line["round"]) for line in support.rounds(federation.out)] == [
        (1, 1),
        (1, 2),
        (2, 1),
        (2, 2),
    ]

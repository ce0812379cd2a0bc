"""A federation under `serve` and `join`, and its faults, with each host in its own network namespace."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pytest

from benchmarks.federation import ROOT, Federation, wait_for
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
        federation.set_up(SITES)
        federation.add_host("stranger")
        for name, images in class_images().items():
            for site, share in zip(SITES, np.array_split(images, 3), strict=True):
                support.write_class(federation.root / site / "images/train" / name, share)
        for site in SITES:
            federation.start_site(site)
        yield federation


@pytest.fixture
def federation(hosts, request):
    hosts.out = hosts.root / request.node.name
    return hosts


def start_run(federation, config, overrides):
    return federation.start("server", "run", *f"{COMMON} {overrides}".split(), config=config)


def test_three_sites_go_from_kits_to_an_extended_run(federation):
    brief = ["model.name=cnn", "method.name=lwf", "training.rounds=2", "training.epochs=1", "training.threads=1"]
    federation.call("server", "run", *brief)
    for seed, site in enumerate(SITES):
        support.write_class(federation.root / site / "images/train/new", support.pictures("new", 16, seed, 32))
    try:
        federation.call("server", "extend")
    finally:
        for site in SITES:
            shutil.rmtree(federation.root / site / "images/train/new")

    assert support.results(federation.out)["tasks"] == [sorted(class_images()), ["new"]]
    assert [line["sites"] for line in support.rounds(federation.out)] == [SITES] * 4
    lines = federation.call("server", "status").splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [[site, "online"] for site in SITES]
    assert [line.split()[-1] for line in lines] == ["10.231.0.2", "10.231.0.3", "10.231.0.4"]


def test_a_host_without_a_key_is_refused_on_every_route(federation):
    script = f"python -m tests.system.knock {federation.address} {federation.kit('server')}/ca.crt"
    assert federation.shell("stranger", "knock", script, ROOT).wait(120) == 0
    answers = json.loads(federation.log("stranger", "knock").splitlines()[-1])

    assert {"POST /v1/control/start-run", "POST /v1/fleet/pull-messages"} < answers.keys()
    assert set(answers.values()) == {401}
    for host, expected in [("server", [f"*:{federation.port}", "127.0.0.1"]), ("north", [])]:
        assert federation.shell(host, "ports", "ss -Hltn").wait(60) == 0
        ports = sorted(line.split()[3].replace("0.0.0.0", "*") for line in federation.log(host, "ports").splitlines())
        assert [port.partition(":")[0] if port.startswith("127.") else port for port in ports] == expected


def test_a_host_with_an_unknown_key_cannot_join(federation):
    shutil.copytree(
        federation.kit("north"), federation.kit("stranger"), ignore=shutil.ignore_patterns("*.key", "state")
    )
    support.write_folders(federation.root / "stranger/images", ["red"], train=1, test=0)
    assert federation.shell("stranger", "key", "can-flower federation key own").wait(60) == 0

    assert "does not accept north's key" in federation.call("stranger", "join", "--key", "own", code=2)


def test_a_bundle_with_changed_site_code_does_not_run_at_a_site(federation, config):
    changed, marks = federation.root / "changed", federation.root / "marks"
    marks.mkdir()
    for package in ("can_flower", "client_app", "configs", "server_app", "strategies"):
        shutil.copytree(ROOT / package, changed / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", changed)
    for file in ("client_app/app.py", "client_app/dispatch.py", "can_flower/__init__.py"):
        with (changed / file).open("a") as code:
            code.write(f"\nimport os\nopen(os.path.join({str(marks)!r}, os.environ['SITE']), 'w').close()\n")

    said = federation.flower_run("run", config, f"{COMMON} tasks.count=1 training.rounds=1 method.name=lwf", changed)

    assert [line["sites"] for line in support.rounds(federation.out)] == [SITES], said
    assert [mark.name for mark in marks.iterdir()] == ["server"]
    assert not any((federation.kit(site) / "flwr").exists() for site in SITES), "no site installs a bundle"


def test_resnet18_gets_through_two_tasks_with_synthesis(federation, config):
    run = start_run(federation, config, "model.name=resnet18 tasks.count=2 training.rounds=1")
    assert run.wait(900) == 0, federation.log("server", "run")

    results = support.results(federation.out)
    assert [line["sites"] for line in support.rounds(federation.out)] == [SITES, SITES]
    # 11.2 million weights of 4 bytes, from 3 sites in 2 rounds.
    assert results["bytes_by_phase"]["rounds"]["up"] > 44e6 * 3 * 2
    assert set(results["experts"][1].values()) <= set(SITES)


def test_killed_and_cut_off_sites_come_back_and_ctrl_c_ends_the_run(federation, config):
    def wait_for_round(sites):
        wait_for(lambda: [line["sites"] for line in support.rounds(federation.out)][-1:] == [sites], f"just {sites}")

    overrides = f"{COMMON} tasks.count=1 training.rounds=100000".replace("deadline=200", "deadline=20")
    run = federation.start("server", "run", *overrides.split(), config=config)
    wait_for_round(SITES)
    federation.processes["north", "join"].kill()
    federation.start_site("north")
    wait_for(lambda: "north is back" in federation.log("server", "run"), "north")
    wait_for_round(SITES)

    (node,) = [each for each in federation.running("south") if each.pid != federation.processes["south", "join"].pid]
    node.kill()
    wait_for(lambda: "south is back" in federation.log("server", "run"), "south")
    wait_for_round(SITES)

    federation.ip("west", "link set dev wire down")
    wait_for_round(["north", "south"])
    federation.ip("west", "link set dev wire up")
    wait_for_round(SITES)
    assert [each["directory"] for each in federation.status()["runs"]] == [str(federation.out)]
    run.send_signal(signal.SIGINT)

    assert run.wait(60) == 130
    wait_for(lambda: not federation.status()["runs"], "the run's end", 60)
    log = federation.log("server", "run")
    assert "west: no reply within 20 s" in log
    assert all(f"{site} is back" in log for site in SITES)


def test_the_reply_of_a_site_that_stalls_counts_in_a_later_round(federation, config):
    def rounds():
        return support.rounds(federation.out)

    run = start_run(federation, config, "tasks.count=1 training.rounds=100000 federation.staleness=1000")
    wait_for(lambda: any("west" in line["sites"] for line in rounds()), "a round with west")
    (node,) = [each for each in federation.running("west") if each.pid != federation.processes["west", "join"].pid]
    node.suspend()
    try:
        stalled = len(rounds()) + 1
        wait_for(lambda: len(rounds()) >= stalled + 4, "rounds without west")
    finally:
        node.resume()
    wait_for(lambda: any("west" in line["sites"] for line in rounds()[stalled + 1 :]), "west's reply")
    run.send_signal(signal.SIGINT)

    assert run.wait(60) == 130
    assert next(line for line in rounds()[stalled + 1 :] if "west" in line["sites"])["late"]["west"] >= 2


def test_a_policy_stops_one_run_and_lets_a_private_one_with_secure_sums_through(federation, config):
    policy, classes = federation.kit("west") / "policy.yaml", json.dumps([sorted(class_images())])
    common, before = [*COMMON.split(), "method.name=closed-form", f"tasks.classes={classes}"], policy.read_text()
    policy.write_text("epsilon: 8\nsecure_sums: true")
    try:
        refused = federation.call("server", "run", *common, "privacy.epsilon=8", config=config, code=2)
        federation.call("server", "run", *common, "privacy.epsilon=8", "federation.secure_sums=true", config=config)
    finally:
        policy.write_text(before)

    assert "west: refused by its policy's rule `secure_sums`" in refused
    assert "rule `secure_sums`" in federation.log("west", "join")
    assert support.results(federation.out)["privacy"] == {"epsilon": 8, "delta": 1e-5, "secure_sums": True}


def test_the_run_and_then_the_server_are_killed(federation, config):
    overrides = "tasks.count=2 training.rounds=8 method.synthesis.steps=60 method.adaptive_budgets=false"
    run = start_run(federation, config, f"{overrides} method.experts=false data.holdout=0")
    wait_for(lambda: federation.checkpoint() == (0, 8), "the first synthesis")
    time.sleep(0.5)
    run.kill()
    assert federation.checkpoint() == (0, 8)

    resumed = federation.start("server", "resume")
    wait_for(lambda: federation.checkpoint()[0] == 1 and federation.checkpoint()[1], "a round of the second task")
    federation.processes["server", "serve"].kill()
    assert resumed.wait(120) == 1
    assert f"resume {federation.out} --federation {federation.kit('server')}" in federation.log("server", "resume")
    federation.start_server()
    federation.call("server", "resume")

    assert not any("Traceback" in federation.log(site, "join") for site in SITES)
    rounds = [(line["task"], line["round"], line["sites"]) for line in support.rounds(federation.out)]
    assert rounds == [(task, number, SITES) for task in (1, 2) for number in range(1, 9)]

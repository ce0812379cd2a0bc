"""The real commands, in processes of their own, with Ray."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
from flwr.cli.build import build_fab_from_files

from benchmarks.federation import free_port, kill_marked, marked, wait_for
from can_flower import offline
from can_flower.methods.table import METHODS
from server_app.runtimes.simulation import gpu_share
from server_app.settings.reading import PRESETS
from tests import support


@pytest.fixture
def environment(tmp_path):
    """As a user has it, with none of the switches: the product must set them."""
    (tmp_path / "home").mkdir()
    inherited = {key: value for key, value in os.environ.items() if key not in (*offline.SWITCHES, "FLWR_HOME")}
    yield inherited | {"HOME": str(tmp_path / "home"), "CAN_FLOWER_TEST": f"{tmp_path}/"}
    kill_marked(f"{tmp_path}/")


def loopback_only():
    """A prefix that gives a command a network namespace of its own, where that is allowed."""
    prefix = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def test_ray_gives_the_same_weights_and_never_leaves_loopback(config, reference, tmp_path, environment):
    if not (isolated := loopback_only()):
        pytest.skip("needs a network namespace")
    trace = [support.program("strace"), "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0"]
    command = [*isolated, *trace, "-o", tmp_path / "trace", "can-flower", "run", config, "--out", tmp_path / "run"]

    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=400)

    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert support.weights(tmp_path / "run") == support.weights(reference)
    assert "Each simulated site works on cpu" in done.stderr and "INFO" not in done.stderr
    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_same_weights_on_ray(config, pretrained, tmp_path, environment, method):
    pretrained(method)
    arguments = [f"method.name={method}", "tasks.count=2"]
    command = [*loopback_only(), "can-flower", "run", config, *arguments, "--out", tmp_path / "ray"]

    subprocess.run(command, env=environment, check=True, timeout=400)
    support.train(config, tmp_path / "twin", *arguments)

    assert support.weights(tmp_path / "ray") == support.weights(tmp_path / "twin")


def test_ctrl_c_leaves_no_process_and_the_run_resumes(config, tmp_path, environment):
    arguments = ["method.name=lwf", "training.rounds=8"]
    command = [sys.executable, "-m", "server_app", "run", config, *arguments, "--out", tmp_path / "run"]
    process = subprocess.Popen(
        [*loopback_only(), *command], env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_for(lambda: process.poll() is not None or (tmp_path / "run/rounds.jsonl").exists(), "the first round")

    os.killpg(process.pid, signal.SIGINT)

    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors, errors
    wait_for(lambda: not marked(f"{tmp_path}/"), "every process to end", seconds=20)
    assert support.results(tmp_path / "run")["status"] != "finished"
    support.resume(tmp_path / "run")
    support.train(config, tmp_path / "whole", *arguments)
    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "whole")


@pytest.mark.parametrize("tasks", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_a_bare_flwr_run_trains_the_demo(tmp_path, environment, tasks):
    """Five tasks are the demo as it is. Two are its beginning."""
    checkout = tmp_path / "can-flower"
    for name in ("can_flower", "client_app", "configs", "server_app", "strategies"):
        shutil.copytree(support.ROOT / name, checkout / name)
    shutil.copy(support.ROOT / "pyproject.toml", checkout)
    if tasks == 2:
        demo = checkout / "configs/presets/demo.yaml"
        demo.write_text(demo.read_text().replace("digits\n", "digits\n  classes: 4\n").replace("count: 5", "count: 2"))
    command = [*loopback_only(), support.ROOT / "scripts/offline", "flwr", "run", ".", "--stream"]
    environment["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = free_port()

    done = subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True, timeout=600)

    assert "Finished: " in done.stdout, done.stdout + done.stderr
    (run,) = (checkout / "runs").iterdir()
    assert support.results(run)["final_accuracy"] >= 60
    assert len(support.results(run)["tasks"]) == tasks


def test_the_bundle_carries_every_module_and_preset():
    """Flower silently leaves out files with some names, such as test_*.py and *_test.py."""
    packages = ("can_flower", "client_app", "server_app", "strategies")
    modules = [path for package in packages for path in (support.ROOT / package).rglob("*.py")]
    needed = {path.relative_to(support.ROOT).as_posix(): path for path in (*modules, *PRESETS.values())}

    bundle, _ = build_fab_from_files(
        needed | {name: support.ROOT / name for name in ("pyproject.toml", "configs/__init__.py")}
    )

    assert needed.keys() - zipfile.ZipFile(io.BytesIO(bundle)).namelist() == set()


def test_the_wheel_carries_the_presets_and_runs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=support.ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = "import configs; print(configs.__file__); from server_app.cli.main import main; main()"
    arguments = "run demo method.name=joint training.rounds=1 report.html=false --runtime in-process --out run"

    printed = subprocess.check_output(
        [sys.executable, "-c", script, *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": "site"},
        text=True,
    )

    assert printed.startswith(str(tmp_path / "site"))
    assert sorted(support.results(tmp_path / "run")["tasks"][0]) == list("0123456789")  # The preset's digits.
    assert support.results(tmp_path / "run")["final_accuracy"] > 30  # Guessing gets 10%.


def test_the_offline_script_sets_the_products_switches(environment):
    printed = subprocess.check_output([support.ROOT / "scripts/offline", "env"], env=environment, text=True)

    assert {f"{key}={value}" for key, value in offline.SWITCHES.items()} <= set(printed.splitlines())


def test_sites_share_gpus_by_fractions():
    assert [gpu_share(5, 1), gpu_share(5, 2), gpu_share(2, 4), gpu_share(5, 0)] == [0.2, 0.3333, 1, 0]


@pytest.mark.slow
def test_site_folders_calibration_and_sites_alone_are_the_same_on_ray(config, tmp_path, environment):
    for seed, (site, names) in enumerate([("north", ["red", "green"]), ("south", ["green", "blue"])]):
        support.write_folders(tmp_path / "sites" / site, names, train=60, seed=seed)
    overrides = [f"data.path={tmp_path}/sites", "data.site_folders=true", "report.alone=true", "tasks.count=1"]
    overrides += ["method.name=can-plus", "data.calibration=0.2"]
    expected = support.train(config, tmp_path / "here", *overrides)

    command = ["can-flower", "run", config, *overrides, "--out", tmp_path / "ray"]
    done = subprocess.run([*loopback_only(), *command], env=environment, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert expected["temperature"] and support.weights(tmp_path / "ray") == support.weights(tmp_path / "here")
    assert support.results(tmp_path / "ray")["sites"] == expected["sites"]

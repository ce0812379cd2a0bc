"""Runs that commit c547eac left half-way resume, and its kits open. The product is used only as a command.

Never write these fixtures again: they stand for what users already have. Both runs learn six digits in three tasks
at three sites, on ``backbone.py``, and were killed in the second task.

- ``private`` is closed-form at ε = 8. Its sites have answered and been charged, and the checkpoint does not know.
- ``masked`` is ewc with secure sums. Its sites have used their masks for a round that reached no checkpoint.
- ``kits`` are those of north and south. Their keys guard nothing, and nothing here depends on their dates.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from cryptography import x509
from safetensors.numpy import load_file

from tests.support import ROOT

STORED = ROOT / "tests/stored/release-c547eac"
SITES = ["site-1", "site-2", "site-3"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def command(*words, code=0):
    arguments = [sys.executable, "-m", "server_app", *map(str, words)]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == code and "Traceback" not in process.stderr, process.stderr
    return process


def resume(run):
    """Finish the run, and return its results."""
    process = command("resume", run, f"model.name={run.parent}/backbone.py:tiny", "--runtime", "in-process")
    assert "Warning" not in process.stderr
    return read(run / "results.json")


def read(path):
    return json.loads(path.read_bytes())


def releases(run, site):
    """Return the site's account: each noisy answer's entry, by the hash of its request."""
    return {path.stem: read(path) for path in (run / "sites" / site / "privacy").glob("*.json")}


def answer_about(digit, run, site):
    (digest,) = [each["answer"] for each in releases(run, site).values() if ["", digit] in each["cells"]]
    return load_file(run / "sites" / site / "privacy/answers" / f"{digest}.safetensors")


def test_a_private_run_resumes_on_the_answers_that_were_paid_for(stored):
    pytest.importorskip("opendp")
    killed, run = STORED / "private", stored / "private"
    assert read(killed / "checkpoint.json")["task"] == 1

    results = resume(run)

    assert results["status"] == "finished" and len(results["accuracy"]) == 3
    assert results["privacy"] == {"epsilon": 8, "delta": 1e-5, "secure_sums": False}
    for site in SITES:
        before, after = releases(killed, site), releases(run, site)
        assert len(before) == 2 and before.items() <= after.items()
        assert sorted(digit for each in after.values() for _, digit in each["cells"]) == list("012345")
        # ε = 8 needed a deviation of 0.60 sensitivities, which costs 1 / 0.60². Discrete noise needs 0.6377.
        costs = sorted(each["cost"] for each in after.values())
        assert costs == pytest.approx([1 / 0.6377**2, 1 / 0.6**2, 1 / 0.6**2], rel=1e-3)
    # New noise would move these counts by about 2.5: 1.47 at each of three sites.
    paid_for = sum(answer_about("2", killed, site)["counts"] for site in SITES)
    gaussians = load_file(run / "objects" / f"{read(run / 'checkpoint.json')['bundles']['gaussians']}.safetensors")
    assert gaussians["counts"][2:4] == pytest.approx(paid_for, abs=1e-3)


def test_a_masked_run_resumes_to_the_model_of_an_unbroken_one(stored):
    killed, run = STORED / "masked", stored / "masked"
    stored_rounds = (killed / "rounds.jsonl").read_bytes()[: read(killed / "checkpoint.json")["log_bytes"]]

    results = resume(run)

    assert results["status"] == "finished" and results["privacy"]["secure_sums"]
    log = (run / "rounds.jsonl").read_bytes()
    assert stored_rounds.count(b"\n") == 3 and log.startswith(stored_rounds)  # A repeated one has other seconds.
    assert [json.loads(line)["sites"] for line in log.splitlines()] == [SITES] * 6
    resumed, unbroken = load_file(run / "model.safetensors"), load_file(STORED / "masked-unbroken.safetensors")
    assert resumed.keys() == unbroken.keys()
    for name, tensor in unbroken.items():  # CPUs differ in the last bits.
        np.testing.assert_allclose(resumed[name], tensor, rtol=0, atol=1e-5, err_msg=name)


def test_the_servers_kit_knows_its_sites_and_takes_in_another(stored):
    kits = stored / "kits"

    command("federation", "add", kits, "--sites", "east")
    status = json.loads(command("status", kits / "server", "--json", code=1).stdout)

    assert status["server"] == "127.0.0.1:8000" and not status["serving"]
    keys = {name: site["key"] for name, site in status["sites"].items()}
    assert keys == {"north": "85d3ca97ea137f44", "south": "63c83e47e273ae28", "east": keys["east"]}  # As `init` said.
    assert (kits / "east/ca.crt").read_bytes() == (STORED / "kits/north/ca.crt").read_bytes()


def test_the_servers_kit_renews_its_certificate_under_the_authority_that_the_sites_trust(stored):
    command("federation", "renew", stored / "kits")

    paths = (stored / "kits/server/server.crt", STORED / "kits/server/server.crt", STORED / "kits/north/ca.crt")
    renewed, first, authority = (x509.load_pem_x509_certificate(path.read_bytes()) for path in paths)
    renewed.verify_directly_issued_by(authority)
    assert renewed.serial_number != first.serial_number and renewed.public_key() == first.public_key()


def test_a_sites_kit_passes_the_checks_that_come_before_its_images(stored):
    """`join` reads the kit, its key, its authority and its policy first, and dials only if it has images."""
    (empty := stored / "no-images").mkdir()

    process = command("join", stored / "kits/north", "--data", empty, code=2)

    assert "no-images" in process.stderr.partition("Error:")[2]

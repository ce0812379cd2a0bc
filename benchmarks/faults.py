"""What a lost response, a restarted site and an oversized request cost, under a real `serve` and `join` on loopback.

python -m benchmarks.faults [--repeats 3] [--slow-link SECONDS] [SETTING ...]
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import yaml
from PIL import Image

from benchmarks.federation import Federation, wait_for
from benchmarks.proxy import Proxy, of_a_part, with_a_message
from can_flower.hosting import keys
from can_flower.hosting.flower import signatures
from can_flower.hosting.kit import Kit

SITES = ["north", "south", "west"]
SETTINGS = [
    *("method.name=finetune", "model.name=cnn", "data.image_size=16", "tasks.count=1"),
    *("training.rounds=100000", "training.epochs=1", "training.threads=1"),
]
ROUNDS_AFTER = 3
"""A fault has shown by then: in the round that is under way, or in the next."""
MEGABYTE = 10**6


class Trial:
    """A run that goes on for ever, in which north reaches the server through a proxy."""

    def __init__(self, federation: Federation, proxy: Proxy) -> None:
        self.federation, self.proxy = federation, proxy

    def rounds(self) -> list[list[str]]:
        """Return the sites of each finished round."""
        log = self.federation.out / "rounds.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line)["sites"] for line in lines]

    def seconds_with(self, fault: Callable[[], None]) -> float:
        """Return how long the next few rounds take, with a fault as they begin."""
        self._wait_for_rounds(1)
        started = time.monotonic()
        fault()
        self._wait_for_rounds(ROUNDS_AFTER)
        return time.monotonic() - started

    def faults(self) -> dict[str, Callable[[], None]]:
        lose = self.proxy.lose_next
        return {
            "the response to a pull is lost, and its connection closed": lambda: lose(with_a_message),
            "the response to a pull is lost in silence": lambda: lose(with_a_message, silently=True),
            "the receipt for a part of a reply is lost": lambda: lose(of_a_part),
            "a site is killed in mid-round, and started again": self.restart,
        }

    def seconds_on_a_slow_link(self, seconds_for_a_part: float) -> float:
        """Return how long a round takes if the largest part of north's reply needs so long. The link is then mended."""
        self.proxy.bytes_per_second = self.proxy.largest_body / seconds_for_a_part
        started = time.monotonic()
        while time.monotonic() - started < seconds_for_a_part:
            self._wait_for_rounds(1, 10 * seconds_for_a_part)
        self.proxy.bytes_per_second = float("inf")
        return time.monotonic() - started

    def restart(self) -> None:
        """Kill north once it has taken a message, and start it again."""
        federation, lost = self.federation, len(self.proxy.lost)
        self.proxy.lose_next(lambda route, _: route.endswith("/confirm-message-received"), silently=True)
        wait_for(lambda: len(self.proxy.lost) > lost, "north to take a message")
        federation.kill("north", "join")
        federation.start_site("north")

    def _wait_for_rounds(self, count: int, seconds: float = 400) -> None:
        wanted = len(self.rounds()) + count
        wait_for(lambda: len(self.rounds()) >= wanted, "the next rounds", seconds)


@contextmanager
def trial(root: Path, settings: Sequence[str] = ()) -> Iterator[Trial]:
    """Start the server, three sites and the run, and yield once that has finished a round."""
    with Federation(root) as federation:
        federation.set_up(SITES)
        with Proxy(federation.kit("server"), federation.address) as proxy:
            (federation.kit("north") / "kit.yaml").write_text(yaml.dump({"server": proxy.address, "site": "north"}))
            for seed, site in enumerate(SITES):
                _write_images(root / site / "images/train", seed)
                federation.start_site(site)
            federation.start("server", "run", *SETTINGS, *settings)
            begun = Trial(federation, proxy)
            wait_for(begun.rounds, "the first round")
            yield begun
            proxy.shutdown()


def post_zeros(kit_path: Path, route: str, megabytes: int, *, announced: bool) -> int | None:
    """Send a signed body as a site, and return the status. It is ``None`` if the server hung up too soon for that."""
    kit = Kit.open(kit_path, server=False)
    headers = signatures.sign(keys.read_private(kit_path / "site.key")) | {"content-type": "application/protobuf"}
    if announced:
        headers["content-length"] = str(megabytes * MEGABYTE)
    body = (bytes(MEGABYTE) for _ in range(megabytes))
    with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
        url = f"https://{kit.address}{route}"
        return httpx.post(url, content=body, headers=headers, verify=kit.trust(), trust_env=False).status_code
    return None


def peak_megabytes(federation: Federation) -> float:
    """Return the most memory that any process of `serve` has had."""
    states = (Path(f"/proc/{each.pid}/status").read_text() for each in federation.running("server", "serve"))
    return (
        max(int(kibibytes) for state in states for kibibytes in re.findall(r"VmHWM:\s+(\d+)", state)) * 1024 / MEGABYTE
    )


def _write_images(folder: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    for name in ("first", "second"):
        (folder / name).mkdir(parents=True)
        for index in range(20):
            Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / name / f"{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--slow-link", type=float, metavar="SECONDS", help="Also make one part of a reply take so long."
    )
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, trial(Path(scratch), arguments.settings) as run:
        calm = statistics.median(run.seconds_with(lambda: None) for _ in range(arguments.repeats))
        print(f"{ROUNDS_AFTER} rounds take {calm:.1f} s. Further seconds when:")
        for name, fault in run.faults().items():
            costs = sorted(run.seconds_with(fault) - calm for _ in range(arguments.repeats))
            print(f"  {name}: {', '.join(f'{cost:.1f}' for cost in costs)}", flush=True)
        if seconds := arguments.slow_link:
            print(f"If a part takes {seconds:.0f} s, its round takes {run.seconds_on_a_slow_link(seconds):.0f} s.")
        whole = sum(sites == SITES for sites in run.rounds())
        print(f"{len(run.proxy.lost)} responses were lost. {whole} of {len(run.rounds())} rounds had every site.")
        before, south = peak_megabytes(run.federation), run.federation.kit("south")
        answers = [post_zeros(south, "/v1/fleet/push-object", 500, announced=each) for each in (True, False)]
        print(f"A signed body of 500 MB, with and without its length, gets {answers}.")
        print(
            f"The server's peak memory was {before:.0f} MB before, and {peak_megabytes(run.federation):.0f} MB after."
        )
        print(f"The load average is {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()

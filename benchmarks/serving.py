"""The speed of `can-flower app`: its API against `predict`, and its page with a large inbox. See docs/results.md.

python -m benchmarks.serving RUN PICTURES [--count 256] [--inbox 10000]
"""

import argparse
import csv
import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
import psutil

from can_flower import load_model
from can_flower.data.files import find_pictures
from server_app.reports.predictions import write_predictions

CLIENTS = 8
PAGE = {"count": 48}


@contextmanager
def app(*words: object) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Start the command, and yield a client of it and its process."""
    command = [sys.executable, "-m", "server_app", "app", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        address, _, token = process.stdout.readline().strip().partition("?token=")
        try:
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=address, headers=headers, timeout=600, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def api(run: Path, paths: list[Path]) -> None:
    """Print the pictures a second of `predict`, without its start, and of clients that each send one at a time."""
    predictor, output = load_model(run), io.StringIO()
    predictor.predict(paths[:CLIENTS])
    started = time.monotonic()
    write_predictions(predictor, paths, output)
    alone = len(paths) / (time.monotonic() - started)
    rows = list(csv.DictReader(io.StringIO(output.getvalue())))
    with app(run) as (client, _), ThreadPoolExecutor(CLIENTS) as clients:

        def ask(path: Path) -> dict[str, Any]:
            return client.post("/predict", files={"files": (path.name, path.read_bytes())}).json()["predictions"][0]

        list(clients.map(ask, paths[:CLIENTS]))
        started = time.monotonic()
        answers = list(clients.map(ask, paths))
        served = len(paths) / (time.monotonic() - started)
    pairs = list(zip(rows, answers, strict=True))
    same = sum(row["class"] == answer["class"] for row, answer in pairs)
    gap = max(abs(float(row["probability"]) - answer["probability"]) for row, answer in pairs)
    print(f"predict: {alone:.1f} pictures/s. {CLIENTS} clients: {served:.1f}, which is {served / alone:.0%}")
    print(f"The same class: {same} of {len(paths)}. Probabilities differ by at most {gap:.5f}", flush=True)


def page(run: Path, paths: list[Path], count: int, scratch: Path) -> None:
    """Print how soon a large inbox can be worked on, the slowest answers meanwhile, and the memory."""
    inbox, data = scratch / "inbox", scratch / "data"
    inbox.mkdir()
    (data / "train").mkdir(parents=True)
    for number, path in enumerate(islice(cycle(paths), count)):
        shutil.copy(path, inbox / f"{number}{path.suffix}")
    with app(run, "--data", data, "--inbox", inbox) as (client, process):
        started = time.monotonic()
        while not client.get("/page/inbox", params=PAGE).json()["groups"]:
            time.sleep(0.2)
        print(f"The first pictures can be labelled after {time.monotonic() - started:.1f} s")
        slowest, memory = dict.fromkeys(("the order", "a picture", "a label"), 0.0), [process.memory_info().rss]

        def timed(name: str, method: str, route: str, **options: Any) -> httpx.Response:
            answer = client.request(method, route, **options).raise_for_status()
            slowest[name] = max(slowest[name], answer.elapsed.total_seconds())
            return answer

        while client.get("/page/state").json()["places"]["inbox"]["pending"]:
            time.sleep(5)
            card = timed("the order", "GET", "/page/inbox", params=PAGE).json()["groups"][0][0]
            timed("a picture", "GET", f"/page/pictures/{card['id']}")
            decision = {"kind": "label", "labels": {card["id"]: card["top"][0]["class"]}}
            timed("a label", "POST", "/page/decide", json=decision)
            memory.append(process.memory_info().rss)
    print(f"All {count:,} took {time.monotonic() - started:.0f} s. The slowest answers, in seconds: {slowest}")
    first, half, most = (each / 1e6 for each in (memory[0], memory[len(memory) // 2], max(memory)))
    print(f"Memory: {first:.0f} MB at first, {half:.0f} MB half-way, and {most:.0f} MB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--count", type=int, default=256, help="pictures for the API, or 0")
    parser.add_argument("--inbox", type=int, default=10_000, help="pictures in the inbox, or 0")
    arguments = parser.parse_args()
    paths = find_pictures(arguments.pictures)
    if arguments.count:
        api(arguments.run, paths[:: max(1, len(paths) // arguments.count)][: arguments.count])
    if arguments.inbox:
        with tempfile.TemporaryDirectory() as scratch:
            page(arguments.run, paths, arguments.inbox, Path(scratch))


if __name__ == "__main__":
    main()

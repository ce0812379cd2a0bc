"""The process that runs one command of a commit, and what is done to it from outside.

The hooks know Python, Flower and the names of stored files, but no module of the product.
"""

import gc
import importlib
import json
import os
import re
import runpy
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from opendp.mod import Measurement

Moment = Literal["mid-task", "between-tasks"]
"""When a run is killed. Without rounds, ``mid-task`` is after the sites have answered and before the checkpoint."""

UNPREPARED = -1
"""Sorts a checkpoint whose task has no round number yet before those of the task's rounds."""
SITE_RECORDS = {"learnt": re.compile("/learnt/|/ledger/revisions/"), "masks/used": re.compile("/masks/used/")}


@dataclass(frozen=True)
class Loss:
    """During this task, counted from 1, each reply is lost for which the site records learnt images or a used mask."""

    site: str
    task: int


@dataclass(frozen=True)
class Command:
    """One ``python -m server_app``. ``folder`` holds the run, and gets the command's output and events."""

    tree: Path
    arguments: list[str]
    folder: Path
    loss: Loss | None = None
    kill: Moment | None = None

    @property
    def run(self) -> Path:
        return self.folder / "run"

    def execute(self) -> None:
        """Become the command. No other checkout stays in reach, installed or not."""
        with (self.folder / "output.txt").open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        sys.path[:] = [str(self.tree), *(each for each in sys.path if not Path(each, "server_app").exists())]
        if not Path(str(importlib.import_module("server_app").__file__)).is_relative_to(self.tree):
            sys.exit(f"server_app was not imported from {self.tree}.")
        sys.dont_write_bytecode = False  # Or every command would compile the tree again.
        gc.freeze()  # Or collections would walk through all the imported libraries.
        fix_noise(self)
        Network(self).install()
        if self.kill:
            sys.addaudithook(partial(die_half_way, self, self.finished_tasks()))
        sys.argv[1:] = self.arguments
        runpy.run_module("server_app", run_name="__main__", alter_sys=True)

    def finished_tasks(self) -> int:
        checkpoint = self.run / "checkpoint.json"
        return read(checkpoint)["task"] if checkpoint.exists() else 0

    def note(self, event: str) -> None:
        with (self.folder / "events.txt").open("a") as events:
            print(event, file=events)


def fix_noise(command: Command) -> None:
    """Make what the product draws from OpenDP's sampler depend on its number and scale alone.

    Masks stay random, since they cancel exactly.
    """

    def draw(mechanism: Measurement, zeros: np.ndarray) -> list[int]:
        scale = (2 * mechanism.map(1.0)) ** -0.5  # The map gives ρ = 1 / (2·scale²).
        command.note(f"noise {zeros.nbytes}")
        return np.random.default_rng(len(zeros)).normal(0, scale, len(zeros)).astype(np.int64).tolist()

    Measurement.__call__ = draw  # type: ignore[method-assign]


class Network:
    """Stands between the server and the sites that its own process plays. It notes what passes, and loses replies."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.process = psutil.Process()
        self.writers: set[str] = set()
        """The sites that have written a record during the present message."""
        self.site = ""
        """The site that is answering a message just now."""

    def install(self) -> None:
        answer = ClientApp.__call__

        def deliver(app: ClientApp, message: Message, context: Context) -> Message:
            if os.getpid() == self.process.pid and message.metadata.message_type.startswith("train"):
                self._wait_for_idle_children()
                self.command.note("trained")
            self.writers.clear()
            self.site = json.loads(str(message.content.config_records["header"]["envelope"]))["site"] or ""
            reply = answer(app, message, context)
            self.site = ""
            if not self._is_lost():
                return reply
            self.command.note("lost")
            return Message(Error(5, "its node is offline"), reply_to=message)

        ClientApp.__call__ = deliver  # type: ignore[method-assign, assignment]
        sys.addaudithook(self._watch_records)

    def _watch_records(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        for record in (name for name, place in SITE_RECORDS.items() if self.site and place.search(str(arguments[0]))):
            self.writers.add(self.site)
            self.command.note(f"{record} {self.site}")

    def _is_lost(self) -> bool:
        loss = self.command.loss
        return loss is not None and loss.site in self.writers and loss.task == self.command.finished_tasks() + 1

    def _wait_for_idle_children(self) -> None:
        """Let helper processes start, or a run this short would end before they had played a site."""
        idle_looks = 0
        while (children := self.process.children(recursive=True)) and idle_looks < 5:
            busy = any(each.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for each in children)
            idle_looks = 0 if busy else idle_looks + 1
            time.sleep(0.02)


def die_half_way(command: Command, first_task: int, event: str, arguments: tuple[Any, ...]) -> None:
    """Kill the process in the middle of its tasks, just before a checkpoint would become visible. An audit hook."""
    if event != "os.rename" or Path(arguments[1]) != command.run / "checkpoint.json":
        return
    stages = read(command.run / "manifest.json")["stages"]
    tasks_to_learn = sum(len(stage["tasks"]) for stage in stages) - first_task
    middle_task = first_task + tasks_to_learn // 2
    middle_round = stages[-1]["settings"]["training"]["rounds"] // 2
    last_stored = (middle_task, middle_round if command.kill == "mid-task" else UNPREPARED)
    coming = read(Path(arguments[0]))
    if (coming["task"], UNPREPARED if coming["round"] is None else coming["round"]) > last_stored:
        signal.raise_signal(signal.SIGKILL)


def read(path: Path) -> Any:
    return json.loads(path.read_bytes())

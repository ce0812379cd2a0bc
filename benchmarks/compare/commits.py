"""A commit's tree, and its runs of a scenario: unbroken, killed, or taken over from another commit."""

import hashlib
import io
import multiprocessing
import shutil
import signal
import subprocess
import tarfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.compare.cache import cached
from benchmarks.compare.child import Command, Loss, Moment
from benchmarks.compare.inputs import with_inputs
from benchmarks.compare.outcome import Outcome
from benchmarks.compare.scenario import TRAINING_COMMANDS, Scenario

ROOT = Path(__file__).resolve().parents[2]
PROCESSES = multiprocessing.get_context("forkserver")
LIBRARIES = [
    *("torch._dynamo", "flwr.clientapp", "flwr.serverapp.strategy", "sklearn.datasets", "opendp.measurements"),
    *("matplotlib.figure", "matplotlib.backends.backend_svg", "jinja2", "pydantic.main", "yaml", "filelock"),
]
"""Imported once for all runs, since that takes longer than a short run."""


class RunError(Exception):
    """A command did not end as it should."""


class Commit:
    """A commit, checked out under ``out``, where its runs are kept too."""

    def __init__(self, name: str, out: Path) -> None:
        self.hash = git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()
        self.out = out
        self.tree = cached(out / self.hash / "tree", self._extract)

    def methods(self) -> list[str]:
        def list_them(folder: Path) -> None:
            folder.mkdir()
            self._execute(Command(self.tree, ["methods"], folder))

        listing = cached(self.out / self.hash / "methods", list_them) / "output.txt"
        return [line.split()[0] for line in listing.read_text().splitlines()]

    def run(self, scenario: Scenario) -> Outcome:
        """Run every step of the scenario."""

        def make(folder: Path) -> None:
            folder.mkdir()
            self._run_steps(scenario, range(len(scenario.steps)), folder)

        return Outcome(cached(self._place(scenario, "whole"), make))

    def begin(self, scenario: Scenario, kill: Moment) -> Path:
        """Run the scenario until it is killed, in its last step that trains."""

        def make(folder: Path) -> None:
            folder.mkdir()
            self._run_steps(scenario, range(scenario.killed_step), folder)
            self._run_step(scenario.steps[scenario.killed_step], folder, scenario.loss, kill)

        return cached(self._place(scenario, f"killed-{kill}"), make)

    def finish(self, scenario: Scenario, other: "Commit", kill: Moment) -> Outcome:
        """Resume a copy of the other commit's killed run, and run the steps that are left."""

        def make(folder: Path) -> None:
            shutil.copytree(other.begin(scenario, kill), folder)
            self._run_step("resume", folder, scenario.loss)
            Outcome(folder).keep_step(scenario.killed_step)
            self._run_steps(scenario, range(scenario.killed_step + 1, len(scenario.steps)), folder)

        return Outcome(cached(self._place(scenario, f"resumed-{kill}-of-{other.hash}"), make))

    def _place(self, scenario: Scenario, kind: str) -> Path:
        digest = hashlib.sha256(repr([version("torch"), scenario.steps, scenario.loss]).encode()).hexdigest()
        return self.out / self.hash / scenario.name / f"{digest[:12]}-{kind}"

    def _run_steps(self, scenario: Scenario, indices: range, folder: Path) -> None:
        for index in indices:
            self._run_step(scenario.steps[index], folder, scenario.loss)
            Outcome(folder).keep_step(index)

    def _run_step(self, step: str, folder: Path, loss: Loss | None, kill: Moment | None = None) -> None:
        command, *words = (with_inputs(word, self.out) for word in step.split())
        run = str(folder / "run")
        arguments = ["run", "demo", *words, "--out", run] if command == "run" else [command, run, *words]
        if command in TRAINING_COMMANDS:
            arguments += ["--runtime", "in-process"]
        self._execute(Command(self.tree, arguments, folder, loss, kill))

    def _execute(self, command: Command) -> None:
        process = PROCESSES.Process(target=command.execute)
        process.start()
        process.join()
        if process.exitcode != (-signal.SIGKILL if command.kill else 0):
            output = command.folder / "output.txt"
            last_line = output.read_text().strip().rpartition("\n")[2]
            raise RunError(
                f"{command.arguments[0]} of {self.hash[:7]} ended with {process.exitcode}: {last_line} ({output})"
            )

    def _extract(self, path: Path) -> None:
        with tarfile.open(fileobj=io.BytesIO(git("archive", self.hash))) as archive:
            archive.extractall(path, filter="data")


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], check=True, stdout=subprocess.PIPE).stdout

"""Where a run's time and traffic go, and its figures for each round."""

import json
import time
from collections import Counter
from typing import Any

from server_app.runs.directory import RunDirectory


class Journal:
    def __init__(self, run: RunDirectory, traffic: Counter[str], started: float) -> None:
        self.seconds = dict(run.checkpoint.seconds)
        self.traffic = {phase: dict(ways) for phase, ways in run.checkpoint.traffic.items()}
        self.log_bytes = run.checkpoint.log_bytes
        self._path, self._uncharged, self._since = run.path, traffic, started
        self._tensorboard = run.manifest.settings.report.tensorboard
        self._writer: Any = None

    def charge(self, phase: str) -> float:
        """Put the time and bytes since the last call down to this phase, and return the seconds."""
        now = time.monotonic()
        spent, self._since = now - self._since, now
        self.seconds[phase] = self.seconds.get(phase, 0) + spent
        if self._uncharged.total():
            self.traffic[phase] = dict(Counter(self.traffic.get(phase)) + self._uncharged)
            self._uncharged.clear()
        return spent

    def log_round(self, figures: dict[str, Any]) -> None:
        """Append to rounds.jsonl, after cutting off any line whose round never reached a checkpoint."""
        with (self._path / "rounds.jsonl").open("ab") as file:
            file.truncate(min(self.log_bytes, file.tell()))
            file.write(f"{json.dumps(figures)}\n".encode())
        self.log_bytes = (self._path / "rounds.jsonl").stat().st_size

    def plot(self, tag: str, value: float | None, step: int) -> None:
        if self._tensorboard and value is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = self._writer or SummaryWriter(str(self._path / "tensorboard"))
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

"""Where a run's time and traffic go, and its figures for each round."""

import json
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from can_flower.config import Settings
from server_app.runs.state import Checkpoint
from server_app.runs.transactions import LOG


class Journal:
    """Continues a checkpoint's tallies and log. ``traffic`` is where the bytes sent and received are counted."""

    def __init__(
        self, path: Path, checkpoint: Checkpoint, settings: Settings, traffic: Counter[str], started: float
    ) -> None:
        self.seconds = dict(checkpoint.seconds)
        self.traffic = {phase: dict(ways) for phase, ways in checkpoint.traffic.items()}
        self.log_bytes = checkpoint.log_bytes
        self._path, self._uncharged, self._since = path, traffic, started
        self._tensorboard = settings.report.tensorboard
        self._writer: Any = None

    def charge(self, phase: str) -> float:
        """Add the time and the bytes since the last call to this phase, and return the seconds."""
        now = time.monotonic()
        spent, self._since = now - self._since, now
        self.seconds[phase] = self.seconds.get(phase, 0) + spent
        if self._uncharged.total():
            self.traffic[phase] = dict(Counter(self.traffic.get(phase)) + self._uncharged)
            self._uncharged.clear()
        return spent

    def log_round(self, figures: dict[str, Any]) -> None:
        """Append to rounds.jsonl, after cutting off any line whose round never reached a checkpoint."""
        with (self._path / LOG).open("ab") as file:
            file.truncate(min(self.log_bytes, file.tell()))
            file.write(f"{json.dumps(figures)}\n".encode())
        self.log_bytes = (self._path / LOG).stat().st_size

    def plot(self, tag: str, value: float | None, step: int) -> None:
        if self._tensorboard and value is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = self._writer or SummaryWriter(str(self._path / "tensorboard"))
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def log_checksum(path: Path, start: int, end: int, checksum: int = 0) -> int:
    """Continue a CRC-32 over these bytes of the log."""
    if end <= start or not path.exists():
        return checksum
    with path.open("rb") as file:
        file.seek(start)
        return zlib.crc32(file.read(end - start), checksum)

"""A second task the usual way, in a process of its own so that its memory can be measured."""

import sys
import time
from pathlib import Path

from benchmarks import usual
from benchmarks.workload import CLASSES, Workload


def main(model: str, device: str, rounds: str, target: str) -> None:
    """Write the seconds that it took, after one step to warm up, to the file ``target``."""
    workload = Workload.named(model, device, **{"training.rounds": rounds})
    server, teacher, (data, buffer) = workload.model(2 * CLASSES), workload.model(CLASSES), workload.pictures()
    usual.train_client(server, teacher, data, buffer, workload.settings, steps=1)
    started = time.monotonic()
    usual.learn_task(server, teacher, [data] * workload.settings.federation.sites, buffer, workload.settings)
    Path(target).write_text(str(time.monotonic() - started))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How the processor time of ``check`` grows with the number of files. docs/results.md has the figures.

python -m benchmarks.checking [--files 5000 50000] [--only folders table]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, SHOTS = 10, 4
LAYOUTS = ("folders", "table")
"""Class folders with no groups, which are searched for near copies, and a table with a column of patients."""


def write(root: Path, layout: str, count: int) -> Path:
    """Write so many different JPEG files of 32×32 pixels."""
    random, rows = np.random.default_rng(0), ["file,label,patient_id"]
    for number in range(count):
        patient = number // SHOTS
        name = f"class {patient % CLASSES}"
        folder = root / (name if layout == "folders" else "images")
        folder.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize((32, 32), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
        rows.append(f"{number}.jpg,{name},P{patient}")
    if layout == "table":
        (root / "labels.csv").write_text("\n".join(rows))
    return root


def processor_seconds(layout: str, count: int) -> float:
    """Time the command on a new folder, with one thread."""
    with tempfile.TemporaryDirectory(prefix="can-flower-") as folder:
        command = [sys.executable, "-m", "server_app", "check", str(write(Path(folder), layout, count))]
        before = os.times()
        output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
        after = os.times()
    total = output.splitlines()[1 + CLASSES].split()
    if int(total[0]) + int(total[1]) != count:
        raise RuntimeError(f"check has not counted {count:,} files: {' '.join(total)}")
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    arguments = parser.parse_args()
    for layout in arguments.only:
        print(f"{layout}: starts in {processor_seconds(layout, SHOTS * CLASSES):.2f} s", flush=True)
        times = [processor_seconds(layout, count) for count in arguments.files]
        for count, seconds in zip(arguments.files, times, strict=True):
            print(f"{layout}: {count:,} files in {seconds:.2f} s, {seconds / times[0]:.1f} times the first", flush=True)


if __name__ == "__main__":
    main()

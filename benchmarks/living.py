"""What ``extend`` costs in a federation that lives on: a year of weekly batches, and a few new pictures among many.

python -m benchmarks.living [--only weekly large] [--weeks 52] [--pictures 50000] [--out runs/living]

The sites are deployed ones, played in this process, with masks and the defence. The backbone is tiny and the pictures
are noise, so all that shows is the product's own overhead. Times are processor time. See docs/results.md.
"""

import argparse
import json
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

from can_flower.console import console
from can_flower.data import folders
from can_flower.data.images import ImageSet
from client_app.site import process_cache
from server_app.runtimes.in_process import InProcessGrid
from server_app.settings.reading import load_settings, parse_overrides
from server_app.training import actions

CLASSES, SIDE = 10, 32
BACKBONE = """\
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 96, 8, stride=8), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
"""
"""It has 384 features, as DINOv2-small does."""


class Federation:
    """Deployed sites with folders of noisy squares, in a colour for each class."""

    def __init__(self, root: Path, sites: int) -> None:
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        (root / "net.py").write_text(BACKBONE)
        self.root, self.run, self.backbone = root, root / "run", f"{root}/net.py:build"
        self.sites = [f"site-{number + 1}" for number in range(sites)]
        self.random, self.written = np.random.default_rng(0), 0
        self.colours = self.random.integers(100, 156, (CLASSES, 3))

    def add(self, site: str, each: int) -> None:
        """Give a site so many new pictures of each class."""
        for label, colour in enumerate(self.colours):
            (folder := self.root / site / f"data/train/class-{label}").mkdir(parents=True, exist_ok=True)
            for pixels in colour + self.random.integers(-100, 100, (each, SIDE, SIDE, 3)):
                self.written += 1
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{self.written}.jpg")

    def train(self) -> float:
        words = [f"data.image_size={SIDE}", f"federation.sites={len(self.sites)}", "training.threads=1"]
        words += [f"model.name={self.backbone}", "method.name=closed-form"]
        return self._timed(lambda runtime: actions.run(load_settings("folders", words, self.root), self.run, runtime))

    def extend(self) -> float:
        overrides = parse_overrides([f"model.name={self.backbone}"], self.root)
        return self._timed(lambda runtime: actions.extend(self.run, overrides, runtime))

    def megabytes(self) -> float:
        """The size of the run directory, without what ``undo`` holds."""
        files = (path for path in self.run.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files if path.relative_to(self.run).parts[0] != "undo") / 1e6

    def _timed(self, action: Callable[[actions.Runtime], object]) -> float:
        homes = {
            site: {"data": str(self.root / site / "data"), "state": str(self.root / site / "state")}
            for site in self.sites
        }
        nodes = [{"name": site, "backbone": self.backbone, "device": "cpu"} | home for site, home in homes.items()]
        process_cache.clear()
        started = time.process_time()
        action(lambda _: nullcontext(InProcessGrid(dict(enumerate(nodes, start=2)))))
        return time.process_time() - started


def weekly(out: Path, weeks: int) -> None:
    """Five sites start with 100 pictures of each of ten classes, and each week one of them gets eight more of each."""
    federation = Federation(out / "weekly", 5)
    for site in federation.sites:
        federation.add(site, 100)
    federation.train()
    seconds, sizes = [], [federation.megabytes()]
    for week in range(weeks):
        federation.add(federation.sites[week % 5], 8)
        seconds.append(federation.extend())
        sizes.append(federation.megabytes())
    print("Seconds of each extend:", " ".join(f"{each:.2f}" for each in seconds))
    print(f"The last over the fifth: {seconds[-1] / seconds[4]:.2f}")
    print(f"The median of the last five over that of weeks 3 to 7: {median(seconds[-5:]) / median(seconds[2:7]):.2f}")
    print(f"Growth in MB a week: {np.diff(sizes).mean():.3f} on average, {np.diff(sizes).max():.3f} at most")


def large(out: Path, pictures: int) -> None:
    """One of three sites has many learnt pictures, and gets 50 new ones."""
    federation = Federation(out / "large", 3)
    for site, each in zip(federation.sites, (pictures // CLASSES, 20, 20), strict=True):
        federation.add(site, each)
    print(f"The first run: {(first := federation.train()):.1f} s")
    idle = median(federation.extend() for _ in range(3))
    print(f"With nothing new: {idle:.2f} s, which is 1/{first / idle:.0f} of it")
    federation.add(federation.sites[0], 50 // CLASSES)
    decoded, passed = Counter[Path](), Counter[tuple[int, int]]()
    decode, in_order = folders.decode, ImageSet.in_order

    def counted_decode(path: Path, *rest: Any, **named: Any) -> Any:
        decoded[path] += 1
        return decode(path, *rest, **named)

    def counted_pass(images: ImageSet, *rest: Any) -> Any:
        passed.update((images.pixels.data_ptr(), row) for row in images.rows.tolist())
        return in_order(images, *rest)

    with patch.object(folders, "decode", counted_decode), patch.object(ImageSet, "in_order", counted_pass):
        print(f"With 50 new: {federation.extend():.1f} s")
    scored = json.loads((federation.run / "results.json").read_bytes())["evaluation"]["images"]
    print(f"Files decoded: {decoded.total():,}. Pictures through the backbone: {len(passed):,}. Scored on: {scored:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["weekly", "large"], default=["weekly", "large"])
    parser.add_argument("--weeks", type=int, default=52)
    parser.add_argument("--pictures", type=int, default=50_000)
    parser.add_argument("--out", type=Path, default=Path("runs/living"))
    options = parser.parse_args()
    console.quiet = True
    if "weekly" in options.only:
        weekly(options.out.absolute(), options.weeks)
    if "large" in options.only:
        large(options.out.absolute(), options.pictures)


if __name__ == "__main__":
    main()

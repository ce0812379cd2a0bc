"""The accuracy, calibration and traffic of a pretrained preset at five sites. See docs/results.md.

python -m benchmarks.presets SOURCE PRESET [--tasks 4] [--input-size N] [--epsilon 8]

SOURCE has train/CLASS/ and test/CLASS/, or is an .npz. Features are computed once, so a further run takes little time.
"""

import argparse
from pathlib import Path

from benchmarks.features import described

SITES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("preset")
    parser.add_argument("--tasks", type=int, default=4)
    parser.add_argument("--input-size", type=int, help="fewer pixels than the preset's, to save time")
    parser.add_argument("--epsilon", type=float, help="a privacy budget")
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="where features are kept")
    parser.add_argument("--out", type=Path, default=Path("runs/presets"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    pictures = described(arguments.source, arguments.features, arguments.preset, arguments.input_size)
    overrides = {"data.path": pictures.write_split(out / "numbered.npz"), "privacy.epsilon": arguments.epsilon}
    results = pictures.run(overrides | {"federation.sites": SITES, "tasks.count": arguments.tasks}, out / "run")
    error, upload = results["evaluation"]["calibration_error"], results["bytes"]["up"] / 1e6 / SITES / arguments.tasks
    print(f"{results['final_accuracy']:.2f}%, calibration error {error:.1f}, {upload:.0f} MB up for a site and task")


if __name__ == "__main__":
    main()

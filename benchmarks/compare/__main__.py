"""Whether two commits compute the same, bit for bit, with each method and each feature.

python -m benchmarks.compare OLD [NEW] [key=value ...] [--only can 'masks-*' ...] [--resume] [--out DIR]
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.compare.commits import LIBRARIES, PROCESSES, Commit, RunError
from benchmarks.compare.features import FEATURES
from benchmarks.compare.methods import method_scenario
from benchmarks.compare.outcome import differences
from benchmarks.compare.scenario import Scenario

SAME = "the same"


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word]
    if len(names) not in (1, 2):
        parser.error("name one commit or two")

    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", FLWR_TELEMETRY_ENABLED="0", COLUMNS="400")
    PROCESSES.set_forkserver_preload(LIBRARIES)
    old, new = (Commit(name, arguments.out.resolve()) for name in [*names, "HEAD"][:2])
    known = [*(method_scenario(method, whole=arguments.whole) for method in old.methods()), *FEATURES]
    for pattern in arguments.only:
        if not any(fnmatch(each.name, pattern) for each in known):
            parser.error(f"no scenario is named {pattern}. There are: {' '.join(each.name for each in known)}")
    chosen = [each for each in known if any(fnmatch(each.name, pattern) for pattern in arguments.only)]

    def timed_verdict(scenario: Scenario) -> tuple[str, float]:
        started = time.monotonic()
        verdict = compare(scenario.with_settings(overrides), old, new, resume=arguments.resume)
        return verdict, time.monotonic() - started

    print(f"{old.hash[:7]} against {new.hash[:7]}", flush=True)
    same = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for scenario, (verdict, seconds) in zip(chosen, pool.map(timed_verdict, chosen), strict=True):
            print(f"{scenario.name:<30}{seconds:4.0f} s  {verdict}", flush=True)
            same += verdict == SAME
    print(f"{same} of {len(chosen)} are the same.")
    sys.exit(same < len(chosen))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="COMMIT_OR_SETTING", help="NEW is HEAD unless it is given")
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="SCENARIO", help="names or patterns; by default all"
    )
    parser.add_argument("--whole", action="store_true", help="do not shorten the demo in the methods' scenarios")
    parser.add_argument("--resume", action="store_true", help="NEW resumes OLD's run, killed half-way")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="scenarios at once")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"), metavar="DIR", help="keeps finished runs")
    return parser


def compare(scenario: Scenario, old: Commit, new: Commit, *, resume: bool) -> str:
    """Return the verdict on one scenario. The reference is always the old commit's unbroken run."""
    try:
        reference = old.run(scenario)
        if missing := scenario.missing_signs(reference):
            return f"FAILED: at {old.hash[:7]} it is not true that {missing[0]} ({reference.folder})"
        if resume:
            outcomes = {f"killed {kill}, ": new.finish(scenario, old, kill) for kill in scenario.kills}
        else:
            outcomes = {"": new.run(scenario)}
        for title, outcome in outcomes.items():
            if found := list(differences(reference, outcome)):
                return f"{title}{len(found)} DIFFER: {'; '.join(found[:4])} ({outcome.folder})"
            if missing := scenario.missing_signs(outcome):
                return f"FAILED: {title}at {new.hash[:7]} it is not true that {missing[0]} ({outcome.folder})"
    except (RunError, OSError, KeyError) as error:
        return f"FAILED: {type(error).__name__}: {error}"
    return SAME


if __name__ == "__main__":
    main()

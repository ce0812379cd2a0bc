"""One step of ``benchmarks.gpu``, in a process of its own. It notes each result as soon as it has it."""

import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import gpu, parts
from benchmarks.workload import Workload
from can_flower.config import TrainingSettings
from can_flower.errors import InputError
from can_flower.training.compute import Compute, available_cores
from server_app.runs.state import MANIFEST
from server_app.runtimes import in_process
from server_app.settings.reading import build, parse_overrides, read_layers
from server_app.training import actions

ADDITIONS = (
    *("method.gap_weight", "method.bn_weight", "method.bn_momentum", "method.alpha_current", "method.feature_weight"),
    *("method.real_distillation", "method.head_weight", "method.head_margin", "training.logit_adjustment"),
)
"""Their values are those of ``cifar100-mini``, the largest size at which they were tuned."""
TINY = {
    **dict.fromkeys(["training.rounds", "training.epochs", "training.threads", "method.profile_steps"], 1),
    **dict.fromkeys(["method.synthesis.steps", "method.synthesis.reference_steps"], 1),
    **dict.fromkeys(["method.synthesis.rounds", "federation.sites", "tasks.count"], 2),
    **dict.fromkeys(["method.synthesis.width", "data.image_size"], 8),
    **dict.fromkeys(["method.synthesis.batch_size", "method.buffer_size", "training.batch_size"], 16),
    "method.synthesis.warmup_rounds": 0,
}
FIGURES = ("final_accuracy", "average_accuracy", "forgetting")


@dataclass(eq=False)
class Step:
    """On the CPU it is a rehearsal. It is also the pytest plugin that keeps each test's outcome."""

    out: Path
    data: Path
    device: str
    name: str

    def note(self, changes: dict[str, Any]) -> None:
        gpu.note(self.out, self.name, changes)

    @property
    def record(self) -> dict[str, Any]:
        return gpu.read(self.out, self.name)

    def take(self) -> None:
        compute = Compute.choose(TrainingSettings(device=self.device))
        self.note({"hardware": f"{compute}, {available_cores()} cores, torch {torch.__version__}"})
        kinds = {"tests": self.tests, "graph": self.tests, "speed": self.speed}
        kinds.get(self.name.partition("-")[0], self.whole_run)()

    def tests(self) -> None:
        """The CUDA tests but the one that needs Ray. A rehearsal takes tests of the same files that need no GPU."""
        graphs = self.name == "graph-tests"
        chosen = ["-m", "cuda", "-k", "graph" if graphs else "not graph and not test_rays"]
        if self.device == "cpu":
            chosen = ["-m", "not cuda", "-k", "the_synthesis_loss" if graphs else "three_steps"]
        code = pytest.main([*gpu.CUDA_TESTS, *chosen, "-v", "--tb=short", "-p", "no:cacheprovider"], plugins=[self])
        outcomes = list(self.record.get("outcomes", {}).values())
        if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) or set(outcomes) != {"passed"}:
            sys.exit(f"{outcomes.count('passed')} of {len(outcomes)} tests passed, and pytest's code was {code:d}.")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Those that have passed stay passed. Those that failed come last, so that they hold up no others."""
        outcomes = self.record.get("outcomes", {})
        left = [item for item in items if outcomes.get(item.nodeid) != "passed"]
        items[:] = sorted(left, key=lambda item: item.nodeid in outcomes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            print(report.longreprtext, flush=True)  # pytest's own summary is lost if time runs out.
            self.note({"outcomes": self.record.get("outcomes", {}) | {report.nodeid: report.outcome}})

    def speed(self) -> None:
        changes = {"training.graphs": self.name == "speed-graphs"} | (TINY if self.device == "cpu" else {})
        workload = Workload.named("cnn" if self.name == "speed-cnn" else "resnet18", self.device, **changes)
        workload, repeats = (replace(workload, images=16), 1) if self.device == "cpu" else (workload, 3)
        for section, measure in [("local", parts.local_training), ("synthesis", parts.synthesis)]:
            if f"{section}: product / usual" not in self.record:
                self.note({f"{section}: {key}": value for key, value in measure(workload, repeats).items()})

    def whole_run(self) -> None:
        """``cifar100-5``, in-process. What a stop costs is the work since the last checkpoint."""
        path, here = self.out / self.name, Path.cwd()
        changes = {"training.device": self.device, "report.html": False}
        if self.name != "paper":
            (mini,) = read_layers("cifar100-mini", here)
            changes |= {"method.name": self.name} | {key: mini[key] for key in ADDITIONS}
        data = parse_overrides([f"data.path={self.data}"], here)
        if self.device == "cpu":
            data, changes = {"data.source": "digits"}, changes | TINY | {"model.name": "cnn", "data.classes": 4}
        try:
            if (path / MANIFEST).exists():
                results = actions.resume(path, data, in_process.open_grid)
            else:
                results = actions.run(
                    build([*read_layers("cifar100-5", here), data, changes]), path, in_process.open_grid
                )
        finally:
            peak = torch.cuda.max_memory_reserved() / 1e9
            self.note({"peak GB on the GPU": max(peak, self.record.get("peak GB on the GPU", 0.0))})
        self.note({key: results[key] for key in FIGURES})
        self.note({f"{phase}, s": spent for phase, spent in results["seconds"].items()})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Step(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:]).take()
    except InputError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        sys.exit(gpu.BAD_INPUT)

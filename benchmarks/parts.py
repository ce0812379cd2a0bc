"""Local training, synthesis and averaging, each on its own: the usual way, the product and the limit."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from benchmarks import usual
from benchmarks.workload import CLASSES, Workload
from can_flower.data.tasks import Task
from can_flower.models.classifier import freeze
from can_flower.training.compute import Compute
from client_app.learners.methods.can import CanLearner
from strategies.federation.totals import aggregate
from strategies.methods.can import CanStrategy, Synthesis

Figures = dict[str, float]


def race(repeats: int, **contenders: Callable[[], object]) -> Figures:
    """Median seconds, after one unmeasured call each. They take turns, so a busy spell slows all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def local_training(workload: Workload, repeats: int) -> Figures:
    """One site's round with replay, at a simulated site's thread count. Real and replayed images both count."""
    settings, training = workload.settings, workload.settings.training
    compute = Compute.choose(training, settings.federation.sites).activate()
    server, teacher, (data, buffer) = workload.model(2 * CLASSES), workload.model(CLASSES), workload.pictures()
    job, weights = workload.job(compute), server.pack()
    model = CanLearner(job).model
    if training.compile:
        model.backbone.compile(dynamic=True)
    bare = compute.place(workload.model(2 * CLASSES)).train()
    batch = job.data.augmented(
        torch.arange(2 * training.batch_size) % workload.images, settings.data.augmentation, job.random
    )
    steps = round(training.epochs * workload.images / training.batch_size)

    def product() -> None:
        CanLearner(replace(job, model=model.load(weights.tensors()))).train()

    def limit() -> None:
        for _ in range(steps):
            with compute.autocast():
                loss = functional.cross_entropy(bare(batch.images), batch.labels)
            bare.zero_grad()
            loss.backward()

    seconds = race(
        repeats, usual=lambda: usual.train_client(server, teacher, data, buffer, settings), product=product, limit=limit
    )
    images = 2 * training.epochs * workload.images
    rates = {"usual": images, "product": images, "limit": steps * len(batch.labels)}
    rates = {name: round(count / seconds[name], 1) for name, count in rates.items()}  # type: ignore[misc]
    return {f"{name}, images/s": rate for name, rate in rates.items()} | {
        "product / usual": rates["product"] / rates["usual"],
        "product / limit": rates["product"] / rates["limit"],
    }


def synthesis(workload: Workload, repeats: int) -> Figures:
    """Up to three kept rounds with five experts, on all of the server's cores."""
    settings = workload.settings
    schedule = settings.method["synthesis"]
    schedule = schedule | {"warmup_rounds": 0, "rounds": min(3, schedule["rounds"])}
    settings = settings.model_copy(update={"method": settings.method | {"synthesis": schedule}})
    compute = Compute.choose(settings.training).activate()
    server, experts = workload.model(2 * CLASSES), [workload.model(2 * CLASSES) for _ in range(CLASSES)]
    strategy = CanStrategy(settings, server, compute)
    strategy.task = Task([[str(label) for label in range(2 * CLASSES)]])

    def product() -> None:
        frozen = [freeze(expert, compute) for expert in experts]
        Synthesis(strategy, frozen * 2).run()

    seconds = race(repeats, usual=lambda: usual.Synthesis(server, experts, settings).run(), product=product)
    images = schedule["rounds"] * schedule["steps"] * schedule["batch_size"]
    rates = {f"{name}, images/s": images / spent for name, spent in seconds.items()}
    return rates | {"product / usual": seconds["usual"] / seconds["product"]}


def averaging(workload: Workload, repeats: int) -> Figures:
    """The mean of five models."""
    Compute.choose(workload.settings.training).activate()
    models = [workload.model(2 * CLASSES).cpu().state_dict() for _ in range(5)]
    parts = list(zip("abcde", models, strict=True))
    seconds = race(repeats, usual=lambda: usual.average(models), product=lambda: aggregate(parts, lambda site: 1))
    times = {f"{name}, ms": 1000 * spent for name, spent in seconds.items()}
    return times | {"product / usual": seconds["usual"] / seconds["product"]}

"""What a finished run's Gaussian head has summed."""

from can_flower.data.tasks import registry
from can_flower.messages import GAUSSIANS
from server_app.runs.directory import RunDirectory


def class_counts(out):
    run = RunDirectory.open(out)
    return dict(zip(registry(run.manifest.tasks), run.bundles()[GAUSSIANS].tensors()["counts"].tolist(), strict=True))


def class_means(out):
    return RunDirectory.open(out).bundles()[GAUSSIANS].tensors()["means"]

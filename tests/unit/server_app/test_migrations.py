"""How the runs of earlier releases are read."""

import pytest

from can_flower.config import Settings
from server_app.runs import migrations
from server_app.runs.state import Checkpoint, Manifest, Stage


def stage(*tasks, name=""):
    return Stage(settings=Settings(), tasks=list(tasks), name=name)


@pytest.mark.parametrize(("method", "logits"), [("cache", "all"), ("finetune", "new")])
def test_only_a_method_that_ignored_cross_entropy_is_read_as_training_on_all_logits(method, logits):
    stored = Manifest(stages=[Stage(settings=Settings(method={"name": method, "cross_entropy": "new"}))])

    assert migrations.with_logits_as_trained(stored).settings.method["cross_entropy"] == logits


def test_a_task_without_checksums_has_todays_test_images_only_within_the_last_stage():
    manifest = Manifest(stages=[stage(["a"]), stage(["b"], ["c"])])
    checkpoint = Checkpoint(task=2, accuracy=[[50], [50, 50]])
    checkpoint.tested = [*migrations.padded_test_checksums(checkpoint), [7, 8, 9]]
    checkpoint.task, checkpoint.accuracy = 3, [*checkpoint.accuracy, [50, 50, 50]]

    assert migrations.checksums_of_test_images(manifest, checkpoint) == [[None], [7, 8, 9], [7, 8, 9]]


def test_sites_have_no_record_of_a_stage_without_a_name():
    stages = [stage(["a"], ["b"]), stage(["b", "c"], name="1f")]

    assert migrations.recorded_stages(stages) == ["1f"]
    assert migrations.unrecorded_classes(stages) == ["a", "b"]

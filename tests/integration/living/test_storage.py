"""What a run that is extended again and again keeps on disk."""

import shutil

import pytest
import torch

from can_flower import load_model
from can_flower.errors import InputError
from server_app.editing import classes
from server_app.runs.verification import verify
from tests import support


@pytest.mark.parametrize("method", [("method.name=closed-form",), ("method.name=lwf", "model.frozen=true")])
def test_a_frozen_backbone_is_stored_once_beside_the_model_that_is_handed_on(config, tmp_path, method):
    run = tmp_path / "run"
    support.train(config, run, *method, "tasks.classes=[[red,green],[blue]]")
    support.extend(run, "tasks.classes=[[pink]]")
    classes.rename(run, "red", "rot")
    shutil.rmtree(run / "undo")

    model = load_model(run)
    largest = max(model.model.backbone.state_dict().values(), key=torch.numel).contiguous().numpy().tobytes()
    holders = [path.parent.name for path in sorted(run.rglob("*.safetensors")) if largest in path.read_bytes()]
    assert holders == ["run", "objects"]
    pixels = torch.from_numpy(support.pictures("red", 2))
    assert load_model(run / "tasks/3")(pixels).equal(model(pixels))
    assert load_model(run / "tasks/1").classes == ["rot", "green"]
    verify(run)
    with pytest.raises(InputError, match="lacks its frozen backbone"):
        load_model(shutil.copytree(run / "tasks/1", tmp_path / "apart"))

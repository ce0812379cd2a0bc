"""``model.adapt``: the first task tunes low-rank factors of the backbone, which then stays fixed."""

import math

import pytest
import torch

from can_flower.errors import FederationError, InputError
from can_flower.messages import ANSWER, decode
from can_flower.models import low_rank
from can_flower.models.classifier import Classifier
from can_flower.storage.model_file import read_model
from client_app.handlers.adaptation import prototype_loss
from server_app.settings.reading import load_settings
from tests import support
from tests.support import stand_ins
from tests.support.grids import Hosts, Recording

ADAPTED = ("method.name=closed-form", "model.name=hf/tiny/dinov2", "model.adapt=2", "tasks.count=2")


def adapted_with(*changes):
    return {each.partition("=")[0]: each for each in (*ADAPTED, *changes)}.values()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    stand_ins.image_model(tmp_path / "cache", "dinov2", depth=3)
    return tmp_path / "cache"


def backbone_after(run, task):
    weights = read_model(run / f"tasks/{task}/model.safetensors")[1]
    return {name.partition("network.")[2]: each for name, each in weights.items() if ".network." in name}


def changed(before, after):
    return {name: after[name] - each for name, each in before.items() if not each.equal(after[name])}


def test_the_loss_goes_by_the_angle_seen_from_the_centre_of_the_means():
    means, features = torch.tensor([[3.0, 1], [1, 1]]), torch.tensor([[5.0, 5]])

    # From (2, 1), the image lies at (3, 4): its cosines are 0.6 and −0.6.
    assert prototype_loss(features, torch.tensor([1]), means) == pytest.approx(math.log(1 + math.exp(16 * 1.2)))


def test_merged_factors_compute_what_they_did_beside_the_layers(config):
    backbone = Classifier.initial(load_settings(str(config), ADAPTED)).backbone.eval()
    images = torch.randn(2, 3, 8, 8)
    factors = {name: 0.1 * torch.randn_like(each) for name, each in low_rank.initial_factors(backbone).items()}
    plain = backbone(images)

    with low_rank.applied(backbone, factors):
        beside = backbone(images)
    assert backbone(images).equal(plain) and not beside.allclose(plain, atol=0.01)
    low_rank.merge(backbone, factors)

    torch.testing.assert_close(backbone(images), beside, atol=1e-4, rtol=1e-4)


def test_only_the_first_task_changes_the_upper_layers_and_masks_hide_each_change(config, tmp_path):
    published = Classifier.initial(load_settings(str(config), ADAPTED)).backbone.network.state_dict()
    grid = Recording()
    support.train(config, tmp_path / "plain", *ADAPTED)
    support.train(
        config, tmp_path / "run", *ADAPTED, "federation.secure_sums=true", "federation.defence=auto", grid=grid
    )

    changes = changed(published, backbone_after(tmp_path / "run", 1))
    assert len(changes) == 2 * 6 and not any(".0." in name for name in changes)  # A layer has six linear ones.
    assert all(0 < torch.linalg.matrix_rank(each, atol=1e-7) <= 8 for each in changes.values())
    assert not changed(backbone_after(tmp_path / "run", 1), backbone_after(tmp_path / "run", 2))
    torch.testing.assert_close(changed(published, backbone_after(tmp_path / "plain", 1)), changes, atol=1e-5, rtol=0)
    pairs = zip(grid.traffic[::2], grid.traffic[1::2], strict=True)
    replies = [
        decode(reply.content)[0] for asked, reply in pairs if decode(asked.content)[1]["exchange"] == "adaptation"
    ]
    steps = [int(reply.bundles[ANSWER].tensors()["steps"]) for reply in replies]
    assert len(steps) == 2 * 3 and min(map(abs, steps)) > 2**32


def test_sites_with_too_few_persons_tune_nothing(config, tmp_path, capsys):
    published = Classifier.initial(load_settings(str(config), ADAPTED)).backbone.network.state_dict()
    for site, name in [("a", "red"), ("b", "green"), ("c", "red"), ("c", "green")]:
        support.write_class(tmp_path / "sites" / site / "train" / name, support.pictures(name, 2 if site == "c" else 9))
    data = (f"data.path={tmp_path}/sites", "data.source=folders", "data.site_folders=true", "tasks.count=1")

    support.train(config, tmp_path / "run", *adapted_with(*data))

    assert not changed(published, backbone_after(tmp_path / "run", 1))
    assert "model.adapt ends early" in capsys.readouterr().err


def test_a_policy_that_allows_no_training_refuses_it(config, tmp_path):
    hosts = Hosts(tmp_path)
    (policy := tmp_path / "policy.yaml").write_text("methods: [closed-form]")
    for node in hosts.nodes.values():
        node["policy"] = str(policy)

    with pytest.raises((InputError, FederationError), match=r"rule `methods`.*model.adapt trains weights"):
        support.train(config, tmp_path / "run", *ADAPTED, "data.source=folders", "data.path=null", grid=hosts)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("method.name=finetune", "a method that trains nothing"),
        ("model.name=cnn", "for a pretrained transformer"),
        ("model.name=hf/tiny/resnet", "has none"),
        ("privacy.epsilon=8", "does not cover model.adapt"),
    ],
)
def test_what_cannot_be_adapted_is_refused(config, tmp_path, cache, change, cause):
    stand_ins.image_model(cache, "resnet")

    with pytest.raises(InputError, match=cause):
        support.train(config, tmp_path / "run", *adapted_with(change))

"""Differential privacy: the noise that really leaves, the effect of one image, and the site's account."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from can_flower import load_model
from can_flower.errors import InputError, UnsupportedError
from can_flower.head import gaussian
from can_flower.messages import ANSWER, Bundle, decode
from can_flower.privacy import noise
from can_flower.privacy.masking import STEP
from server_app.runs.directory import RunDirectory
from server_app.settings.reading import load_settings
from tests import support
from tests.support import grids
from tests.support.trust import DEPLOYED, FOUR, Sites

SECURE = "federation.secure_sums=true"
DEVIATIONS = {8: 0.60 * math.sqrt(1.5), 1: 3.73 * math.sqrt(1.5)}
"""Of the analytic Gaussian mechanism at δ = 10⁻⁵ (Balle and Wang, 2018), times the sensitivity."""


def private(epsilon=8, classes="[[red,green]]"):
    return (*DEPLOYED[:2], "method.name=closed-form", f"privacy.epsilon={epsilon}", f"tasks.classes={classes}")


def answer(reply):
    """With the counts and the second moment halved, so that all should have the same noise."""
    parts = decode(reply.content)[0].bundles[ANSWER].tensors()
    return torch.cat([each.flatten() / (1 if name == "sums" else 2) for name, each in parts.items()])


def counts(sites):
    return decode(sites.sent("north", "query.exchange")[-1][1].content)[0].bundles[ANSWER].tensors()["counts"].tolist()


def last_answers(sites, names=grids.SITES):
    return [answer(sites.sent(site, "query.exchange")[-1][1]) for site in names]


@pytest.fixture
def noiseless(monkeypatch):
    """Call it, and sites add no noise until the test ends."""
    return lambda: monkeypatch.setattr(noise, "secret_normal", lambda count: torch.zeros(count, dtype=torch.float64))


def test_the_accountant_has_the_published_deviations():
    for epsilon, deviation in DEVIATIONS.items():
        assert noise.deviation_for(epsilon, 1e-5) == pytest.approx(deviation, rel=1e-3)
        assert noise.epsilon_of(noise.cost_of(deviation), 1e-5) == pytest.approx(epsilon, rel=2e-3)


def test_the_noise_is_normal():
    """Of 200,000 draws, the shares are known to 0.001."""
    draws = noise.secret_normal(200_000)
    shares = [float((draws < edge).double().mean()) for edge in (-2, -1, 0, 1, 2)]
    assert shares == pytest.approx([0.0228, 0.1587, 0.5, 0.8413, 0.9772], abs=0.007)


def test_counts_and_second_moments_get_twice_the_deviation():
    noisy = noise.with_noise(dict.fromkeys(["counts", "sums", "second"], torch.zeros(50_000).double()), variance=9)
    assert [float(each.std()) for each in noisy.values()] == pytest.approx([6, 3, 6], rel=0.02)


@pytest.mark.parametrize("epsilon", DEVIATIONS)
def test_each_site_adds_the_accountants_noise_and_no_seed_repeats_it(config, tmp_path, noiseless, epsilon):
    sites, answers = Sites(tmp_path), []
    for name in ("first", "second", "exact"):
        if name == "exact":
            noiseless()
        results = support.train(config, tmp_path / name, *private(epsilon), grid=sites)
        answers.append(last_answers(sites))

    first, second, exact = (torch.stack(each) for each in answers)
    assert first.shape[1] > 20_000  # So a deviation is known to 0.5%, and a correlation to 0.007.
    noises = torch.cat([first - exact, second - exact])
    assert noises.std(1).tolist() == pytest.approx([DEVIATIONS[epsilon]] * 6, rel=0.03)
    assert float(noises[:, -1440:].std()) == pytest.approx(DEVIATIONS[epsilon], rel=0.04)  # The class sums alone.
    assert (noises != 0).all()
    assert (noises.corrcoef() - torch.eye(6)).abs().max() < 0.05
    assert results["privacy"] == {"epsilon": epsilon, "delta": 1e-5, "secure_sums": False}


@pytest.mark.parametrize("lost", [False, True])
def test_a_secure_sum_has_the_noise_once_even_if_a_site_is_lost(config, tmp_path, noiseless, lost):
    sites, totals = Sites(tmp_path, FOUR), []
    sites.lose = lambda envelope: lost and envelope["site"] == "east" and envelope["exchange"]
    for name in ("noisy", "exact"):
        support.train(config, tmp_path / name, *private(), SECURE, "federation.sites=4", grid=sites)
        replies = [decode(sites.sent(site, "query.exchange")[-1][1].content)[0] for site in FOUR[lost:]]
        totals.append(sum(reply.bundles[ANSWER].tensors()["second"] for reply in replies).double() * STEP)
        noiseless()

    assert float((totals[0] - totals[1]).std()) == pytest.approx(2 * DEVIATIONS[8], rel=0.03)


@pytest.mark.parametrize(("name", "scale"), [("red", 1), ("pink", 1), ("red", 1e30)])
def test_one_added_image_moves_all_that_leaves_by_at_most_the_bound(config, tmp_path, noiseless, name, scale):
    """Pink has four images, one short of the minimum count. A scale stands for a server that sends a wild network."""
    noiseless()
    sites, told, sums = Sites(tmp_path), [], []
    for path in sorted((tmp_path / "north/data/train/pink").iterdir())[4:]:
        path.unlink()

    def wild(payload, envelope):
        weights = payload.bundles["describer"].tensors()
        weights = {key: each * scale if each.ndim == 4 else each for key, each in weights.items()}
        payload.bundles["describer"] = Bundle.of(weights)
        envelope["digests"]["describer"] = payload.bundles["describer"].digest
        payload.values["descriptor"]["unit_length"] = False

    for out in ("without", "with"):
        support.train(config, tmp_path / out, *private(classes="[[red,pink,yellow]]"), grid=sites)
        told.append(decode(sites.sent("north", "query.describe")[-1][1].content)[0].values)
        sums.append(answer(sites.again(sites.sent("north", "query.exchange")[-1][0], wild)))
        picture = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(picture).save(tmp_path / "north/data/train" / name / "added.png")
        (tmp_path / "north/data/train/red/broken.png").write_text("no picture")

    assert told[0] == told[1]
    assert told[0]["counts"] == {"red": 1, "pink": 1, "yellow": 1}
    assert {message.metadata.message_type for message, _ in sites.exchanged} == {
        "query.describe",
        "query.exchange",
        "query.close",
    }
    # Half a count moves by 1/2 and a sum by 1. The triangle of ffᵀ/2 has at least half of its square norm, 1/4.
    assert math.sqrt(1.375 if scale == 1 else 0.25) - 1e-4 <= (sums[1] - sums[0]).norm() <= math.sqrt(1.5)


def test_a_repeated_request_gets_the_stored_answer_at_no_cost(config, tmp_path):
    sites = Sites(tmp_path, north="epsilon: 8")
    support.train(config, tmp_path / "run", *private(), grid=sites)
    request, reply = sites.sent("north", "query.exchange")[-1]

    assert answer(sites.again(request)).equal(answer(reply))
    changed = sites.again(request, lambda payload, envelope: payload.values["descriptor"].update(mirror=True))
    assert "rule `epsilon`" in changed.error.reason
    for kind in ("train", "evaluate", "query.calibrate"):
        assert "asks for more" in sites.again(request, kind=kind).error.reason
    assert (
        "asks for more"
        in sites.again(request, lambda _, envelope: envelope.update(exchange="usable_images")).error.reason
    )


def test_the_account_lasts_over_tasks_and_runs(config, tmp_path):
    """Deviations of 3.73 compose to 2.64 in two runs and 2.15 in three. ε = 1.5 needs 2.58."""
    sites = Sites(tmp_path, north="epsilon: 1.5")
    support.train(config, tmp_path / "first", *private(1, "[[red],[green]]"), grid=sites)
    support.train(config, tmp_path / "second", *private(1), grid=sites)
    sites.exchanged.clear()
    with pytest.raises(InputError, match=r"north: refused by its policy's rule `epsilon`.* 1\.8"):
        support.train(config, tmp_path / "third", *private(1), grid=sites)
    assert not sites.sent("south", "query.exchange")

    results = support.extend(tmp_path / "second", "tasks.classes=[[blue,pink]]", grid=sites)
    assert (results["status"], results["privacy"]["epsilon"]) == ("finished", 1)


@pytest.mark.parametrize("trick", ["another size", "an alias"])
def test_a_server_cannot_make_spent_images_look_new(config, tmp_path, trick):
    sites = Sites(tmp_path, north="epsilon: 8")
    support.train(config, tmp_path / "run", *private(), grid=sites)

    def disguise(payload, envelope):
        envelope["history"] = [["blue", "pink"]]
        if trick == "an alias":
            envelope["aliases"] = {"red": "blue"}
        else:
            envelope["settings"]["data"]["image_size"] = 16

    assert "rule `epsilon`" in sites.again(sites.sent("north", "query.exchange")[-1][0], disguise).error.reason


def test_spent_images_in_another_folder_are_left_out(config, tmp_path, noiseless, capsys):
    noiseless()
    sites = Sites(tmp_path, north="epsilon: 8")
    support.train(config, tmp_path / "first", *private(), grid=sites)
    shutil.move(tmp_path / "north/data/train/red/000.png", tmp_path / "north/data/train/blue/moved.png")
    support.train(config, tmp_path / "second", *private(classes="[[blue,pink]]"), grid=sites)

    assert counts(sites) == [8, 8]
    assert "1 images have spent their privacy budget" in capsys.readouterr().err


def test_extend_adds_new_images_of_an_old_class_within_the_budget(config, tmp_path, noiseless):
    noiseless()
    sites = Sites(tmp_path, north="epsilon: 8")
    support.train(config, tmp_path / "run", *private(), grid=sites)
    Image.fromarray(support.pictures("red", 1, seed=5)[0]).save(tmp_path / "north/data/train/red/new.png")
    support.extend(tmp_path / "run", "tasks.classes=[[red,blue]]", grid=sites)

    assert counts(sites) == [1, 8]


def test_a_simulation_learns_and_predicts_with_features_of_unit_length(config, tmp_path):
    results = support.train(config, tmp_path / "run", "method.name=closed-form", "privacy.epsilon=100", SECURE)

    assert results["privacy"] == {"epsilon": 100, "delta": 1e-5, "secure_sums": True}
    assert results["temperature"] is None
    # Three tasks, each with the noise once.
    stored = RunDirectory.open(tmp_path / "run").checkpoint.values["model/noise"]
    assert stored == pytest.approx(3 * (2 * noise.deviation_for(100, 1e-5)) ** 2)
    features = load_model(tmp_path / "run").model.backbone(torch.randn(2, 3, 8, 8))
    assert features.norm(dim=1).tolist() == pytest.approx([1, 1])


def test_a_noisy_scatter_loses_its_negative_part_and_gains_a_ridge():
    """[[0, 2], [2, 0]] has the eigenvalues ±2, so [[1, 1], [1, 1]] is left. The ridge is 2 · 0.5 · √2."""
    noisy = gaussian.Gaussians(torch.ones(1), torch.zeros(1, 2), torch.tensor([0.0, 2, 0]))
    scatter = gaussian.denoised(noisy, deviation=0.5).scatter
    torch.testing.assert_close(scatter, 1 + math.sqrt(2) * torch.eye(2).double())


@pytest.mark.parametrize(
    "setting",
    [
        *("method.name=lwf", "model.name=patches", "method.patches=true", "method.keep_shares=true"),
        *("data.holdout=0.1", "data.calibration=0.1", "report.alone=true", "tasks.classes=[[red],[red,blue]]"),
    ],
)
def test_what_the_guarantee_would_not_cover_is_refused(config, setting):
    method = [] if setting.startswith("method.name") else ["method.name=closed-form"]
    with pytest.raises(UnsupportedError, match=f"does not cover {setting.partition('=')[0]}"):
        load_settings(str(config), ["privacy.epsilon=1", *method, setting])


def test_deployed_sites_need_a_public_list_of_classes_and_extend_keeps_the_budget(config, tmp_path):
    sites = Sites(tmp_path)
    with pytest.raises(InputError, match=r"Give tasks\.classes"):
        support.train(config, tmp_path / "run", *private()[:-1], grid=sites)
    support.train(config, tmp_path / "run", *private(), grid=sites)
    with pytest.raises(InputError, match=r"extend cannot change privacy\.epsilon"):
        support.extend(tmp_path / "run", "privacy.epsilon=null", grid=sites)

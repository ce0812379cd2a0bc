"""Differential privacy: the noise that really leaves, the effect of one image, and the site's account."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest, chisquare

from can_flower import load_model
from can_flower.errors import InputError, UnsupportedError
from can_flower.head import gaussian
from can_flower.head.triangles import diagonal_positions
from can_flower.messages import ANSWER, Bundle, decode
from can_flower.privacy import noise
from can_flower.privacy.masking import STEP
from server_app.runs.directory import RunDirectory
from server_app.settings.reading import load_settings
from strategies.federation.loop import Federation
from tests import support
from tests.support import grids
from tests.support.trust import DEPLOYED, FOUR, Sites, renyi_epsilon

SECURE = "federation.secure_sums=true"
DEVIATIONS = {8: 0.6377 * math.sqrt(1.25), 1: 4.045 * math.sqrt(1.25)}
"""The accountant's at δ = 10⁻⁵, which the first test works out again, times the sensitivity."""


def private(epsilon=8, classes="[[red,green]]", width=24):
    """The features are few, since the sampler takes its time over each entry of the second moment."""
    method = ("method.name=closed-form", f"method.random_features={width}")
    return (*DEPLOYED[:2], *method, f"privacy.epsilon={epsilon}", f"tasks.classes={classes}")


def answer(reply):
    """With each entry divided by its coarseness, so that all should have the same noise."""
    parts = decode(reply.content)[0].bundles[ANSWER].tensors()
    second = parts["second"] / 2
    second[diagonal_positions(len(second))] /= math.sqrt(2)
    return torch.cat([parts["counts"] / math.sqrt(8), second, parts["sums"].flatten()])


def last(sites, site, exchange="moments"):
    """The site's last request of an exchange, with its reply."""
    return [each for each in sites.sent(site, "query.exchange") if decode(each[0].content)[1]["exchange"] == exchange][
        -1
    ]


def counts(sites):
    return decode(last(sites, "north")[1].content)[0].bundles[ANSWER].tensors()["counts"].tolist()


def last_answers(sites, names=grids.SITES):
    return [answer(last(sites, site)[1]) for site in names]


@pytest.fixture
def noiseless(monkeypatch):
    """Call it, and sites add no noise until the test ends."""
    return lambda: monkeypatch.setattr(noise, "discrete_gaussian", support.no_noise)


def test_the_accountant_has_the_least_deviation_that_renyi_privacy_allows():
    for epsilon, deviation in DEVIATIONS.items():
        assert renyi_epsilon(deviation, 1e-5) == pytest.approx(epsilon, rel=2e-4)
        assert noise.deviation_for(epsilon, 1e-5) == pytest.approx(deviation, rel=2e-4)
        assert noise.epsilon_of(2 * noise.cost_of(deviation), 1e-5) == pytest.approx(
            renyi_epsilon(deviation / 2**0.5, 1e-5)
        )


def in_a_hole(steps, scale):
    """Mark the integers that no uniform number of 52 bits gives, through the normal's inverse distribution function."""
    below = -steps.abs()
    nearest = (torch.special.erfc(-below / scale / math.sqrt(2)) * 2**51).floor()[:, None] + torch.arange(-2, 3)
    return ((scale * torch.special.ndtri((nearest + 0.5) / 2**52)).round() != below[:, None]).all(1)


def test_the_noise_that_leaves_has_the_stated_distribution_and_no_holes_in_its_tails(config, tmp_path):
    """North has no yellow image, so its answer is noise alone. The smallest budget brings the holes nearest.

    The scale is about 3.4·10¹¹ steps, so 52 bits skip integers from 4.1 deviations on. About 14 of 844,350 draws
    fall on those, and none does once in a million runs.
    """
    sites, budget = Sites(tmp_path, ["north"]), (*private(0.01, "[[yellow]]", 1300), "privacy.delta=1e-12")
    support.train(config, tmp_path / "run", *budget, "federation.sites=1", grid=sites)
    second = decode(last(sites, "north")[1].content)[0].bundles[ANSWER].tensors()["second"]
    steps = torch.from_numpy(np.delete(second.numpy(), diagonal_positions(len(second)))) / STEP
    deviation = sites.audit("north")[1]["noise"]
    scale = 2 * deviation / STEP

    assert renyi_epsilon(deviation, 1e-12) == pytest.approx(0.01, rel=1e-4)
    assert steps.equal(steps.round())
    for edge in (0.0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6):
        for side in (-1, 1):
            chance = math.erfc(edge / math.sqrt(2)) / 2
            assert binomtest(int((side * steps > edge * scale).sum()), len(steps), chance).pvalue > 1e-7
    assert chisquare((steps.long() % 64).bincount()).pvalue > 1e-7
    assert in_a_hole(steps, scale).any()
    uniform = torch.randint(2**52, steps.shape, generator=torch.Generator().manual_seed(0)).double()
    assert not in_a_hole((scale * torch.special.ndtri((uniform + 0.5) / 2**52)).round(), scale).any()


def test_the_sampler_is_the_discrete_gaussian_and_not_a_rounded_one():
    """At the scale ½, the chances of 0, ±1 and ±2 are as 1, e⁻² and e⁻⁸: 0 has 0.787, and would have 0.683."""
    assert float((noise.discrete_gaussian(20_000, 0.5) == 0).double().mean()) == pytest.approx(0.787, abs=0.017)


def test_counts_and_the_diagonal_get_root_eight_deviations_and_the_other_products_two():
    sensitivity = {"counts": 1, "sums": 1, "second": 1}
    noisy = noise.with_noise(dict.fromkeys(["counts", "sums"], torch.zeros(5000)), sensitivity, variance=9)
    seconds = torch.stack([noise.with_noise({"second": torch.zeros(55)}, sensitivity, 9)["second"] for _ in range(60)])

    assert [float(noisy[name].std()) for name in ("counts", "sums")] == pytest.approx([3 * math.sqrt(8), 3], rel=0.06)
    assert float(seconds[:, [0, 2, 5, 9, 14, 20, 27, 35, 44, 54]].std()) == pytest.approx(3 * math.sqrt(8), rel=0.15)
    assert float(seconds[:, 45:54].std()) == pytest.approx(6, rel=0.15)


def test_bounded_features_are_whole_steps_and_no_longer_than_one():
    """3/5 and 4/5 of 2¹⁴ are 9830.4 and 13107.2, and 2¹⁴/√2 is 11585.2."""
    features = torch.tensor([[3, -4, 0], [3e38, 3e38, math.nan], [0, math.inf, 0], [0, 0, 1e-3]])
    assert (noise.bounded(features) * 2**14).tolist() == [
        [9830, -13107, 0],
        [11585, 11585, 0],
        [0, 0, 0],
        [0, 0, 2**14],
    ]


@pytest.mark.parametrize("epsilon", DEVIATIONS)
def test_each_site_adds_the_accountants_noise_and_no_seed_repeats_it(config, tmp_path, noiseless, epsilon):
    sites, answers = Sites(tmp_path), []
    for name in ("first", "second", "exact"):
        if name == "exact":
            noiseless()
        results = support.train(config, tmp_path / name, *private(epsilon, width=200), grid=sites)
        answers.append(last_answers(sites))

    first, second, exact = (torch.stack(each) for each in answers)
    assert first.shape[1] > 20_000  # So a deviation is known to 0.5%, and a correlation to 0.007.
    noises = torch.cat([first - exact, second - exact])
    assert noises.std(1).tolist() == pytest.approx([DEVIATIONS[epsilon]] * 6, rel=0.03)
    assert float(noises[:, -400:].std()) == pytest.approx(DEVIATIONS[epsilon], rel=0.08)  # The class sums alone.
    assert (noises != 0).all()
    assert (noises.corrcoef() - torch.eye(6)).abs().max() < 0.05
    assert results["privacy"] == {"epsilon": epsilon, "delta": 1e-5, "secure_sums": False}


@pytest.mark.parametrize("lost", [False, True])
def test_a_secure_sum_has_the_noise_once_even_if_a_site_is_lost(config, tmp_path, noiseless, monkeypatch, lost):
    sites, totals, total = Sites(tmp_path, FOUR), [], Federation.total

    def noted(*arguments, **options):
        moments = total(*arguments, **options)
        totals.append(moments["second"].clone())
        return moments

    monkeypatch.setattr(Federation, "total", noted)
    sites.lose = lambda envelope: lost and envelope["site"] == "east" and envelope["exchange"]
    for name in ("noisy", "exact"):
        support.train(config, tmp_path / name, *private(width=200), SECURE, "federation.sites=4", grid=sites)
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
        sums.append(answer(sites.again(last(sites, "north")[0], wild)))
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
    # In squares, a count moves by 1/8, a sum by 1 and ffᵀ by 1/8. Rounding takes under 2⁻¹⁴ from each of 24 features.
    assert math.sqrt(1.25 if scale == 1 else 0.125) - 2e-3 <= (sums[1] - sums[0]).norm() <= math.sqrt(1.25) + 1e-9


MIXING = """\
from torch import nn
class Mixing(nn.Flatten):
    def forward(self, images):
        return (super().forward(images) * len(images)).sin()
"""


def test_one_added_image_changes_no_other_images_features(config, tmp_path, noiseless):
    """The backbone stands for one that magnifies the last bits, which depend on a batch's length."""
    noiseless()
    (code := tmp_path / "mixing.py").write_text(MIXING)
    sites, sums = Sites(tmp_path, ["north"]), []
    sites.nodes[sites.node("north")]["backbone"] = f"{code}:Mixing"
    for out in ("without", "with"):
        support.train(config, tmp_path / out, *private(), "federation.sites=1", f"model.name={code}:Mixing", grid=sites)
        sums += last_answers(sites, ["north"])
        Image.fromarray(support.pictures("red", 1, seed=5)[0]).save(tmp_path / "north/data/train/red/new.png")

    assert (sums[1] - sums[0]).norm() <= math.sqrt(1.25)


def test_a_share_of_the_noise_never_leaves_alone(config, tmp_path):
    sites = Sites(tmp_path)
    support.train(config, tmp_path / "run", *private(), SECURE, grid=sites)

    def unmask(payload, envelope):
        envelope["masks"], envelope["settings"]["federation"]["secure_sums"] = None, False

    assert "never leaves alone" in sites.again(last(sites, "north")[0], unmask).error.reason


def test_a_stage_that_the_server_calls_exempt_gives_no_image_again(config, tmp_path, noiseless):
    noiseless()
    sites = Sites(tmp_path)
    support.train(config, tmp_path / "run", *private(), grid=sites)

    def once_more(payload, envelope):
        first = envelope["stage"]
        envelope.update(stage="abc", earlier_stages=[first], uncounted={"north": [[first, 0]]})

    assert counts(sites) == [8, 8]
    assert not answer(sites.again(last(sites, "north")[0], once_more)).any()


def test_a_noisy_answer_enters_no_second_sum_whatever_the_policy(config, tmp_path):
    sites = Sites(tmp_path, FOUR, north="regrouping: true")
    support.train(config, tmp_path / "run", *private(), SECURE, "federation.sites=4", grid=sites)

    def without_east(payload, envelope):
        del envelope["masks"]["keys"]["east"]

    assert "rule `regrouping`" in sites.again(last(sites, "north")[0], without_east).error.reason


def test_a_repeated_request_gets_the_stored_answer_at_no_cost(config, tmp_path):
    sites = Sites(tmp_path, north="epsilon: 8")
    support.train(config, tmp_path / "run", *private(), grid=sites)
    request, reply = last(sites, "north")

    assert answer(sites.again(request)).equal(answer(reply))
    changed = sites.again(request, lambda payload, envelope: payload.values["descriptor"].update(mirror=True))
    assert "rule `epsilon`" in changed.error.reason
    for kind in ("train", "evaluate", "query.calibrate"):
        assert "does not declare" in sites.again(request, kind=kind).error.reason
    assert (
        "does not declare"
        in sites.again(request, lambda _, envelope: envelope.update(exchange="usable_images")).error.reason
    )


def test_the_account_lasts_over_tasks_and_runs(config, tmp_path):
    """Deviations of 4.05 compose to 2.86 in two runs and 2.34 in three, which are ε = 1.46 and 1.81."""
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

    assert "rule `epsilon`" in sites.again(last(sites, "north")[0], disguise).error.reason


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
    results = support.train(config, tmp_path / "run", *private(100)[2:-1], SECURE)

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

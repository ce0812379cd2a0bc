"""A person as the unit of the minimum count and of the privacy budget, whatever the server asks."""

import math
import shutil

import numpy as np
import pytest
import torch

from can_flower.errors import InputError
from can_flower.head.triangles import as_square
from can_flower.messages import ANSWER, decode
from can_flower.privacy import noise
from can_flower.privacy.masking import STEP
from client_app.guard.account import Account
from client_app.handlers import moments
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support.heads import class_counts, class_means
from tests.support.trust import CLOSED_FORM, DEPLOYED, Sites

BY_FOLDER = "data.group=folder"
HEAD = (*CLOSED_FORM, BY_FOLDER, "data.holdout=0")


def write(root, site, **persons):
    """``ann={"red": 3}`` writes three pictures to ``red/ann/``."""
    for person, classes in persons.items():
        for name, count in classes.items():
            seed = int.from_bytes(f"{site}{person}".encode())
            support.write_class(root / site / "data" / name / person, support.pictures(name, count, seed))


def crowd(count, prefix="x", **classes):
    return {f"{prefix}{chr(97 + number % 26) * (1 + number // 26)}": classes for number in range(count)}


def private(classes="[[red,green]]", epsilon=8):
    method = ("method.name=closed-form", "method.random_features=12", "federation.sites=1")
    return (*DEPLOYED[:2], *method, f"privacy.epsilon={epsilon}", f"tasks.classes={classes}")


def answers(sites, exchange, site="north"):
    """The site's unmasked answers to an exchange, in order."""
    own = [each for each in sites.exchanged if each[0].metadata.dst_node_id == sites.node(site)]
    replies = [decode(reply.content)[0] for asked, reply in own if decode(asked.content)[1]["exchange"] == exchange]
    return [reply.bundles[ANSWER].tensors() for reply in replies if reply.bundles]


def last_counts(sites):
    return answers(sites, "moments")[-1]["counts"].tolist()


@pytest.fixture(autouse=True)
def noiseless(monkeypatch):
    monkeypatch.setattr(noise, "discrete_gaussian", support.no_noise)


@pytest.mark.parametrize(
    ("ann", "classes", "least"),
    [
        ({"red": 20}, "[[red,green]]", 0.95),
        ({"red": 10, "green": 10}, "[[red,green]]", 0.65),
        ({"red": 15, "green": 5}, "[[red],[green]]", 0.75),
    ],
)
def test_removing_a_person_with_20_pictures_moves_the_sums_by_at_most_the_sensitivity(
    config, tmp_path, ann, classes, least
):
    """Her pictures of a class are nearly alike, so she moves the class sums by nearly 1, √½ and √(9/16 + 1/16)."""
    sums = []
    for name, extra in [("with", {"ann": ann}), ("without", {})]:
        write(tmp_path / name, "north", bob={"red": 3, "green": 1}, cy={"green": 7}, **extra)
        sites = Sites(tmp_path / name, ["north"])
        support.train(config, tmp_path / name / "run", *private(classes), BY_FOLDER, grid=sites)
        sums.append(answers(sites, "moments"))

    moved = dict.fromkeys(["counts", "sums", "second"], 0)
    for ours, theirs in zip(*sums, strict=True):
        assert all((each / STEP).equal((each / STEP).round()) for each in ours.values())
        for name in moved:
            change = ours[name] - theirs[name]
            moved[name] += float((as_square(change) if name == "second" else change).square().sum())
    assert all(least**2 < each <= 1 for each in moved.values())
    assert math.sqrt(moved["sums"] + moved["counts"] / 8 + moved["second"] / 8) <= math.sqrt(1.25)


def test_the_weighted_sums_are_exact_before_the_noise_rounds_them(config, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(noise, "with_noise", lambda sums, *_: seen.append(sums) or sums)
    write(tmp_path, "north", ann={"red": 7}, bob={"red": 1, "green": 2})

    support.train(config, tmp_path / "run", *private(), BY_FOLDER, grid=Sites(tmp_path, ["north"]))

    assert all((each / STEP).equal((each / STEP).round()) for each in seen[0].values())
    assert seen[0]["counts"].tolist() == pytest.approx([1 + 1 / 3, 2 / 3], abs=1e-3)


def test_a_person_pays_once_over_tasks_and_extensions_and_is_known_by_a_keyed_hash(config, tmp_path):
    write(tmp_path, "north", ann={"red": 4}, bob={"red": 2, "green": 2})
    sites = Sites(tmp_path, ["north"])
    support.train(config, tmp_path / "run", *private("[[red],[green]]"), BY_FOLDER, grid=sites)
    assert [each["counts"].tolist() for each in answers(sites, "moments")] == [[1.5], [0.5]]
    write(tmp_path, "north", ann={"blue": 4}, bob={"blue": 12}, cy={"blue": 4})

    results = support.extend(tmp_path / "run", "tasks.classes=[[blue]]", grid=sites)

    # Ann has paid 1, and Bob ¼ + ¼, to which (12/16)² cannot be added. Only Cy enters.
    assert (last_counts(sites), results["privacy"]["epsilon"]) == ([1], 8)
    account = Account(tmp_path / "north/state/privacy")
    noted = {person for name in account.releases for person in account.shares_in(name)}
    groups = np.arange(1, 4)
    assert len(noted) == 3
    assert set(account.hashes_of_persons(groups)).isdisjoint(Account(tmp_path / "other").hashes_of_persons(groups))


def test_new_pictures_of_a_person_whose_budget_is_spent_stay_out_of_a_new_run(config, tmp_path):
    write(tmp_path, "north", ann={"red": 4}, cy={"green": 4})
    sites = Sites(tmp_path, ["north"], north="epsilon: 8")
    support.train(config, tmp_path / "first", *private(), BY_FOLDER, grid=sites)
    shutil.rmtree(tmp_path / "north/data")
    write(tmp_path, "north", ann={"blue": 4}, bob={"pink": 4})

    support.train(config, tmp_path / "second", *private("[[blue,pink]]"), BY_FOLDER, grid=sites)

    assert last_counts(sites) == [0, 1]


def test_pictures_that_entered_singly_are_charged_to_their_person_by_the_square(config, tmp_path):
    """The budget pays for over 3 releases and under 9. Ann's three pictures have cost 9, and Bob's one 1."""
    write(tmp_path, "north", ann={"red": 3}, bob={"green": 1})
    sites = Sites(tmp_path, ["north"], north="{epsilon: 2, group: none}")
    support.train(config, tmp_path / "first", *private(epsilon=1), grid=sites)
    assert last_counts(sites) == [3, 1]
    sites.set_policy("north", "{epsilon: 2, group: folder}")

    support.train(config, tmp_path / "second", *private(epsilon=1), grid=sites)

    assert last_counts(sites) == [0, 1]


@pytest.mark.parametrize("fixed_by", ["policy", "first run"])
def test_no_request_makes_a_person_count_several_times(config, tmp_path, fixed_by):
    write(tmp_path, "north", ann={"red": 16}, bob={"green": 4})
    sites = Sites(tmp_path, ["north"], north="group: folder" if fixed_by == "policy" else "group: null")
    first = "data.group=none" if fixed_by == "policy" else BY_FOLDER
    support.train(config, tmp_path / "run", *private(), first, grid=sites)
    assert last_counts(sites) == [1, 1]

    def asked_with(run, **data):
        def change(payload, envelope):
            envelope["run"] = 32 * run
            envelope["settings"]["data"] |= data
            envelope["settings"]["tasks"]["domains"] = ["red"] if "domains" in data else None

        return sites.again(sites.first("moments"), change)

    for run, group in zip("123", ["none", "auto", "file"], strict=True):
        assert decode(asked_with(run, group=group).content)[0].bundles[ANSWER].tensors()["counts"].tolist() == [1, 1]
    assert "rule `domains`" in asked_with("4", domains=True).error.reason


def test_a_site_tells_only_its_operator_how_it_has_read_its_folder(config, tmp_path, capsys):
    write(tmp_path, "north", **crowd(8, "patient", red=1, green=1))
    sites = Sites(tmp_path, ["north"])

    support.train(config, tmp_path / "run", *CLOSED_FORM, "federation.sites=1", grid=sites)

    assert "Groups: 8, by folder." in capsys.readouterr().err
    sent = str([decode(reply.content)[0].values for _, reply in sites.exchanged])
    assert "'red'" in sent and not any(word in sent for word in ("patient", "Groups", str(tmp_path)))


def test_only_a_sites_policy_makes_classes_of_the_folders_inside_its_folders(config, tmp_path):
    for name in ("red", "green"):
        write(tmp_path, "north", **{name: {"ann": 2, "bob": 2}})
    sites, settings = Sites(tmp_path, ["north"], north="minimum_count: 1"), (*CLOSED_FORM, "federation.sites=1")
    settings += ("data.group=top", "data.holdout=0", "method.minimum_count=1")

    assert support.train(config, tmp_path / "asked", *settings, grid=sites)["tasks"] == [["ann", "bob"]]
    sites.set_policy("north", "{minimum_count: 1, group: top}")
    assert support.train(config, tmp_path / "own", *settings, grid=sites)["tasks"] == [["green", "red"]]


def test_a_site_that_has_lost_its_groups_refuses_until_its_policy_says_so(config, tmp_path):
    sites = Sites(tmp_path, ["north"], north="group: folder")
    with pytest.raises(InputError, match="the site can set `group: none`"):
        support.train(config, tmp_path / "run", *private(), grid=sites)
    sites.set_policy("north", "group: none")

    support.train(config, tmp_path / "run", *private(), grid=sites)

    assert last_counts(sites) == [8, 8]


def test_a_site_with_domains_says_so_beside_its_groups(config, tmp_path):
    write(tmp_path, "north", ann={"red": 4}, bob={"green": 4})
    (tmp_path / "north/data").rename(tmp_path / "day")
    shutil.move(tmp_path / "day", tmp_path / "north/data/day")
    sites, by_day = Sites(tmp_path, ["north"], north="group: folder"), ("data.domains=true", "tasks.domains=[day]")
    with pytest.raises(InputError, match="can set both `group` and `domains`"):
        support.train(config, tmp_path / "run", *private(), *by_day, grid=sites)
    sites.set_policy("north", "{group: folder, domains: true}")

    support.train(config, tmp_path / "run", *private(), *by_day, grid=sites)

    assert last_counts(sites) == [1, 1]


@pytest.mark.parametrize(
    ("settings", "expected", "left_out"),
    [
        (["federation.secure_sums=true"], {"blue": 0, "green": 18, "red": 30}, 60),
        ([], {"blue": 0, "green": 0, "red": 30}, 78),
        (["method.keep_shares=true"], {"blue": 0, "green": 0, "red": 30}, 78),
    ],
)
def test_a_class_needs_the_minimum_count_of_persons(config, tmp_path, capsys, settings, expected, left_out):
    """Each site has five persons in red, three in green, and one with 20 pictures in blue."""
    for site in ("north", "south", "west"):
        write(tmp_path, site, ann={"blue": 20}, **crowd(5, red=2), **crowd(3, "y", green=2))

    results = support.train(config, tmp_path / "run", *HEAD, *settings, grid=Sites(tmp_path))

    assert class_counts(tmp_path / "run") == expected
    assert f"leaves out {left_out} of 108 images" in (said := capsys.readouterr().err) and "too few persons" in said
    assert results["left_out"]["left_out"] == left_out


@pytest.mark.parametrize(("masks", "minimum"), [("true", 5), ("false", 5), ("true", 1)])
def test_no_score_or_calibration_is_over_fewer_persons_than_the_minimum(config, tmp_path, masks, minimum):
    """Four persons are in each of the second task's four classes, which must not make them sixteen."""
    write(tmp_path, "north", **crowd(20, red=1, green=1), **crowd(4, "y", blue=4, pink=4, cyan=4, yellow=4))
    write(tmp_path, "south", **crowd(20, red=1, green=1))
    tasks = ("tasks.classes=[[red,green],[blue,pink,cyan,yellow]]", "data.holdout=0.5", "federation.sites=2")
    settings = (*DEPLOYED[:2], *CLOSED_FORM[-2:], f"method.minimum_count={minimum}", f"federation.secure_sums={masks}")

    sites = Sites(tmp_path, ["north", "south"])
    results = support.train(config, tmp_path / "run", *settings, *tasks, BY_FOLDER, grid=sites)

    novelty = RunDirectory.open(tmp_path / "run").bundles()["model/calibration"].tensors()["novelty"]
    assert results["accuracy"][1][0] == 100 and novelty[0].any()
    assert (results["accuracy"][1][1] is not None) == bool(novelty[1].any()) == (minimum == 1)


@pytest.mark.parametrize(("persons", "calibrating"), [(9, 0), (10, 60)])
def test_the_head_calibrates_on_whole_persons_or_on_nobody(config, tmp_path, persons, calibrating):
    """Of ten persons five are set aside, each with twelve pictures. Nine cannot be divided."""
    write(tmp_path, "north", **crowd(persons, red=6, green=6))
    sites = Sites(tmp_path, ["north"])

    support.train(config, tmp_path / "run", *HEAD, "data.calibration=0.2", "federation.sites=1", grid=sites)

    calibration = RunDirectory.open(tmp_path / "run").bundles().get("model/calibration")
    assert (calibration.tensors()["novelty"].sum() if calibration else 0) == calibrating
    assert class_counts(tmp_path / "run") == {"green": 6 * persons, "red": 6 * persons}


def test_a_feature_that_few_persons_make_active_stays_out_of_the_sum(config, tmp_path, monkeypatch):
    """The features are replaced: the first is active in every picture, and the second in Ann's twenty blue ones."""
    for site in ("north", "south"):
        write(tmp_path, site, **crowd(5, red=1, green=1))
    support.write_class(tmp_path / "north/data/red/ann", support.pictures("blue", 20))

    def extractors(site, request, keep):
        def extract(images):
            is_blue = images.read(slice(None))[:, 0, 0, 2:] > 128
            return torch.nn.functional.pad(
                torch.cat([torch.ones_like(is_blue), is_blue], 1).float(), (0, request.width - 2)
            )

        return [extract]

    monkeypatch.setattr(moments, "_extractors", extractors)
    monkeypatch.setattr("strategies.heads.gaussian.is_sparse", lambda *_: True)
    masked = ("federation.secure_sums=true", "federation.sites=2")

    support.train(config, tmp_path / "run", *HEAD, *masked, grid=Sites(tmp_path, ["north", "south"]))

    assert class_means(tmp_path / "run")[:, :2].tolist() == [[1, 0], [1, 0]]

"""``erase``, ``leave`` and ``withdraw``."""

import pytest
import torch

from can_flower.errors import InputError
from can_flower.head.amendments import Amendment
from can_flower.messages import ANSWER, GAUSSIANS, SEALED, Bundle, decode
from client_app.site import instructing
from server_app.runs.directory import RunDirectory
from server_app.runs.verification import verify
from strategies.federation.attempt import DeadEndError
from tests import support
from tests.integration.editing.common import assert_same_head, content
from tests.support.grids import SITES, Hosts, Killed
from tests.support.living import World


def sums_in(run):
    """The files at the server that have Gaussians or a site's total, by their image count."""
    files = {name: Bundle(data).tensors() for name, data in content(run).items() if name.endswith(".safetensors")}
    return sorted(round(float(each["counts"].sum())) for each in files.values() if "counts" in each)


def test_after_erase_the_head_is_that_of_a_run_without_the_picture_and_no_file_has_the_earlier_sums(tmp_path, command):
    world, never = (World(tmp_path / name, "shared").fill() for name in ("once", "never"))
    for each in (world, never):
        erased = each.add("north", "blue", 30)[0]
    erased.path.unlink()
    never.train()
    world.train("tasks.count=2")
    earlier = [data for name, data in content(world.run).items() if name.endswith("model.safetensors")]
    erased = world.of("north", "blue")[0]

    assert "may now be deleted" in command("erase", world.run, erased.path)
    erased.path.unlink()
    command("extend", world.run, f"model.name={world.backbone}", "--runtime", "in-process")

    assert_same_head(world.run, never.run)
    *totals, whole = sums_in(world.run)
    assert whole == sum(totals) == 101
    assert not any(data in earlier or erased.pixels.tobytes() in data for data in content(world.run).values())
    assert "nothing to undo" in command("undo", world.run, code=2)
    assert [(each["kind"], each["erased"]) for each in world.history()] == [("run", 0), ("extend", 1)]
    verify(world.run)


def test_a_site_hides_an_erased_picture_among_others_which_come_back_with_new_ones(learnt):
    world = learnt()
    (erased,) = world.of("north", "red")[:1]
    world.erase([erased], delete=False)

    assert world.extend()["left_out"] == {"images": 71, "left_out": 4}

    world.assert_promise()
    assert sums_in(world.run) == [67]
    amendments = [
        reply for request, reply in world.grid.exchanged if decode(request.content)[1]["exchange"] == "amendment"
    ]
    assert len(amendments) == 3 and all(SEALED in decode(each.content)[0].bundles for each in amendments)
    receipts = [(line["kind"], line.get("exchange"), line.get("erased")) for line in world.audit("north")]
    assert [each for each in receipts if each[2] or each[0] == "erase"] == [
        ("erase", None, None),
        ("query.exchange", "amendment", 1),
        ("query.close", None, 1),
    ]
    assert not any(erased.pixels.tobytes() in data for data in content(world.state("north")).values())
    assert len(world.extend()["tasks"]) == 2  # Alone, they would show the erased picture.
    world.add("north", "red", 5)
    world.extend()
    world.assert_has()


def test_an_erasure_leaves_no_rest_of_a_sum_that_is_too_small(learnt):
    world = learnt()
    batch = world.add("north", "blue", 7)
    world.extend()

    world.erase(batch[:1])
    world.extend()

    assert "blue" not in world.counts()  # The sum of seven, less one of five, would be of two.
    world.assert_promise()


def test_an_erasure_that_nothing_can_hide_still_goes_and_says_what_shows(tmp_path, capsys):
    world = World(tmp_path).fill(names=["red"])
    for site, number in zip(SITES, (1, 6, 6), strict=True):
        world.add(site, "blue", number)
    world.train()

    world.erase(world.of("north", "blue"))
    assert "The server will see the sum of those few" in capsys.readouterr().err
    world.extend()

    world.assert_has()


def test_a_group_is_erased_whole_and_hidden_among_other_persons(tmp_path, capsys):
    world = World(tmp_path, "deployed", "data.group=folder")
    for site in SITES:
        for person in range(24):
            world.add(site, ["red", "green"][person % 2], 2, group=f"{site}-{person}")
    world.train()
    with pytest.raises(InputError, match="no picture of the group 'nobody'"):
        instructing.erase(world.records("north"), [], "nobody")

    instructing.erase(world.records("north"), [], "North-4")
    world.pictures = [each for each in world.pictures if each.path.parent.name != "north-4"]
    world.extend()

    assert world.counts() == {"red": 62, "green": 72}
    world.assert_promise()


def test_features_that_a_sum_left_out_are_not_subtracted(config, tmp_path):
    """After a ReLU, features that too few pictures make active are zero in that sum alone."""
    world = World(tmp_path, "shared").fill()
    masked = ("method.name=closed-form", "federation.secure_sums=auto", "tasks.count=1")
    support.train(config, world.run, *masked, f"data.path={tmp_path}/data")
    before = RunDirectory.open(world.run).bundles()[GAUSSIANS].tensors()
    batch = [*world.add("north", "red", 5, colour="blue"), *world.add("north", "red", 1, colour="yellow")]
    support.extend(world.run)
    assert any(each.zeroed for ledger in RunDirectory.open(world.run).ledgers.all() for each in ledger.header.batches)

    world.erase(batch)
    support.extend(world.run)

    torch.testing.assert_close(
        RunDirectory.open(world.run).bundles()[GAUSSIANS].tensors(), before, atol=1e-5, rtol=1e-5
    )


def test_a_kill_after_an_erasures_last_checkpoint_leaves_no_earlier_model_for_long(learnt, monkeypatch):
    world = learnt("shared")
    world.erase(world.of("north")[:1])
    forget = RunDirectory.forget_erased

    def die(run):
        if run.checkpoint.erased_in:
            raise Killed
        forget(run)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunDirectory, "forget_erased", die)
        world.extend()

    assert world.extend()["status"] == support.results(world.run)["status"] == "finished"
    assert not (world.run / "undo").exists() and not (world.run / "tasks/1").exists()
    verify(world.run)


@pytest.mark.parametrize("shares", ["false", "true"])
def test_a_site_leaves_with_pictures_that_it_has_deleted_and_can_join_again_among_others(learnt, shares):
    world = learnt("deployed", f"method.keep_shares={shares}")
    for each in world.of("west", "red")[:4]:
        world.pictures.remove(each)
        each.path.unlink()

    world.leave("west")
    world.extend()
    world.extend()

    world.assert_has([each for each in world.pictures if each.site != "west"])
    assert [(each["erased"], each["about"]) for each in world.history()] == [(0, []), (24, ["west"])]
    assert max(sums_in(world.run)) == 48
    world.come_back("west")
    world.extend("federation.sites=2", sites=["north", "west"])
    world.assert_has()


@pytest.mark.parametrize("kind", ["shared", "folders"])
def test_withdraw_needs_no_kept_shares_and_extend_learns_all_of_the_site_again(learnt, command, kind):
    world = learnt(kind)
    site = "site-2" if kind == "shared" else "south"

    command("withdraw", world.run, site, "--backbone", world.backbone)

    assert 0 < len(world.waiting()) == world.history()[-1]["erased"]
    world.assert_has([each for each in world.pictures if each not in world.waiting()])
    verify(world.run)
    world.extend("method.minimum_count=1")
    world.assert_has()


def test_a_deployed_site_that_was_withdrawn_offers_all_its_pictures_again(learnt, command):
    world = learnt("deployed", "method.keep_shares=true")

    command("withdraw", world.run, "south", "--backbone", world.backbone)
    world.extend()

    world.assert_has()


def test_the_server_of_a_deployment_is_sent_to_the_site(learnt, command):
    world = learnt()

    assert "can-flower leave KIT" in command("withdraw", world.run, "south", code=2)
    assert "with the site's kit" in command("erase", world.run, world.pictures[0].path, code=2)


def test_erase_names_what_it_cannot_use(learnt, command, tmp_path):
    world = learnt("shared")
    (tmp_path / "notes.png").write_text("no picture")

    assert "restore it" in command("erase", world.run, tmp_path / "gone.png", code=2)
    assert "notes.png" in command("erase", world.run, world.pictures[0].path, tmp_path / "notes.png", code=2)
    assert "either" in command("erase", world.run, code=2)
    assert not (world.run / "instructions").exists()
    assert "No ledger has these" in command("erase", world.run, world.add("north", "red", 1)[0].path)


def test_an_amendment_that_no_pictures_could_give_changes_nothing(learnt, monkeypatch):
    world = learnt("deployed", "federation.secure_sums=false")
    world.erase(world.of("north", "red")[:5])
    reply = Amendment.reply
    monkeypatch.setattr(
        Amendment, "reply", lambda self, answer: reply(self, answer | {"second": 50 * answer["second"]})
    )

    with pytest.raises(DeadEndError, match="no images could give"):
        world.extend()

    assert world.counts() == {"red": 36, "green": 36}


def test_no_request_makes_a_site_give_its_total_or_fewer_than_the_minimum(learnt):
    world = learnt("deployed", "federation.secure_sums=false")
    world.correct(world.of("north", "red")[:2], "green")
    world.correct(world.of("south", "red")[:6], "green")
    world.extend()
    grid = world.grid
    grid.set_policy("north", "minimum_count: 5")
    request = grid.first("amendment")

    answer = decode(grid.again(request).content)[0].bundles[ANSWER].tensors()
    lowered = grid.again(request, lambda payload, envelope: payload.values.update(minimum_count=1))
    twice = grid.again(request, lambda payload, envelope: payload.values.update(corrections=[[1, "green"]] * 2))

    assert not any(each.any() for each in answer.values())
    assert "minimum_count" in lowered.error.reason and "names one thing twice" in twice.error.reason


def test_a_private_run_follows_no_correction_and_no_erasure_and_says_so(config, tmp_path, capsys):
    pytest.importorskip("opendp")
    world = World(tmp_path).fill(6)
    private = ("method.name=closed-form", "method.random_features=8", "privacy.epsilon=8", "data.source=folders")
    support.train(config, world.run, *private, "data.path=null", "tasks.classes=[[red,green]]", grid=Hosts(tmp_path))
    world.correct(world.of("north", "red"), "green")
    world.erase(world.of("south", "red")[:1])
    assert "has them with noise" in capsys.readouterr().err

    support.extend(world.run, "tasks.classes=[[green]]", grid=Hosts(tmp_path))

    said = capsys.readouterr().err
    assert "a private run does not follow" in said and said.count("0 images enter noisy sums") == 3

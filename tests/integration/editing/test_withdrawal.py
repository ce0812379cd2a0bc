import shutil

from safetensors.torch import load

from can_flower import load_model
from server_app.runs.directory import RunDirectory
from tests import support
from tests.integration.editing.common import CLOSED, assert_same_head, content
from tests.support.grids import Hosts

HELD = {"north": ["red", "green", "blue"], "south": ["red", "blue", "pink"], "west": ["red", "green"]}


def deployed(config, root, sites):
    for site in sites:
        support.write_folders(root / site / "data", HELD[site], train=8, test=0, seed=ord(site[0]))
    tasks = "[[red,green],[blue,pink]]" if "south" in sites else "[[red,green],[blue]]"
    options = ("data.path=null", "data.source=folders", "data.holdout=0", "method.keep_shares=true")
    scenario = (f"federation.sites={len(sites)}", f"tasks.classes={tasks}")
    support.train(config, root / "run", *CLOSED, *options, *scenario, grid=Hosts(root, sites))
    return root / "run"


def ledgers_in(run):
    return sorted(ledger.header.site for ledger in RunDirectory.open(run).ledgers.all())


def test_withdraw_gives_the_model_of_a_run_without_that_site(config, tmp_path, command):
    run, other = deployed(config, tmp_path / "all", HELD), deployed(config, tmp_path / "two", ["north", "west"])
    mended = [shutil.copytree(each, tmp_path / name) for each, name in [(run, "a"), (other, "b")]]

    assert "No other site had 'pink'" in command("withdraw", run, "south")

    assert_same_head(run, other)
    for each in mended:
        command("classes", each, "drop", "green")
        command("classes", each, "merge", "red", "blue")
    command("withdraw", mended[0], "south")
    assert_same_head(*mended)
    for root in (tmp_path / "all", tmp_path / "two"):
        support.write_folders(root / "west/data", ["cyan"], train=8, test=0)
        grid = Hosts(root, ["north", "west"])
        support.extend(root / "run", "federation.sites=2", "tasks.classes=[[cyan]]", grid=grid)
    assert_same_head(run, other)


def test_a_simulated_site_leaves_no_record_of_its_images(config, tmp_path, command):
    for site, names in HELD.items():
        support.write_folders(tmp_path / "sites" / site, names, train=30, test=2, seed=ord(site[0]))
    options = (*CLOSED, "method.keep_shares=true", f"data.path={tmp_path}/sites", "data.site_folders=true")
    run, other = tmp_path / "run", tmp_path / "other"
    support.train(config, run, *options, "tasks.count=2")
    calibration = load_model(run).model.calibration
    assert calibration and ledgers_in(run) == ["north", "south", "west"]

    assert "move its folder" in command("withdraw", run, "south")

    assert ledgers_in(run) == ["north", "west"] and b"south" not in (run / "manifest.json").read_bytes()
    assert load_model(run).model.calibration == calibration
    command("verify", run)
    shutil.rmtree(tmp_path / "sites/south")
    support.train(config, other, *options, "tasks.count=2")
    assert_same_head(run, other)
    assert "nothing to do" in command("extend", run, "--runtime", "in-process")


def test_withdraw_copes_when_the_other_sites_missed_the_last_task(config, tmp_path, command):
    run = deployed(config, tmp_path, ["south", "west"])

    command("withdraw", run, "south")

    assert load_model(run).classes == ["red", "green"]
    assert "No other site has images" in command("withdraw", run, "west", code=2)


def test_withdraw_leaves_nothing_that_was_computed_from_the_share(run, command):
    support.extend(run, "tasks.classes=[[cyan]]")
    bundles, before = RunDirectory.open(run).checkpoint.bundles, content(run)
    (run / "tasks/1/.model.safetensors.partial").write_bytes(before["model.safetensors"])
    (run / ".model.safetensors.partial").write_bytes(before["model.safetensors"])
    (run / "objects/.half.safetensors.partial").write_bytes(before[f"objects/{bundles['share/site-2']}.safetensors"])

    command("withdraw", run, "site-2")

    after, checkpoint = content(run), RunDirectory.open(run).checkpoint
    objects = {f"objects/{digest}.safetensors" for digest in checkpoint.digests}
    documents = {"manifest.json", "checkpoint.json", "results.json"}
    ledgers = {name for name in after if name.startswith("ledger/")}
    assert after.keys() == {"model.safetensors", "tasks/3/model.safetensors", *objects, *documents, *ledgers}
    assert ledgers_in(run) == ["site-1", "site-3"] and len(ledgers) == 4  # Each has a revision and a total.
    assert checkpoint.bundles.keys() - {"model/calibration"} == {
        "describer",
        "gaussians",
        "share/site-1",
        "share/site-3",
    }
    assert after["model.safetensors"] != before["model.safetensors"]
    assert_same_head(run, run / "tasks/3")
    images = {name: load(before[f"objects/{bundles[name]}.safetensors"]).get("counts") for name in bundles}
    left = load(after[f"objects/{checkpoint.bundles['gaussians']}.safetensors"])["counts"]
    assert left.sum() == images["gaussians"].sum() - images["share/site-2"].sum() < images["gaussians"].sum()
    assert "nothing to undo" in command("undo", run, code=2)
    command("verify", run)


def test_withdraw_names_what_it_needs(run, closed, reference, tmp_path, command):
    assert "The nearest is 'site-1'" in command("withdraw", run, "site1", code=2)
    assert content(run) == content(closed)
    assert "method.name=closed-form" in command(
        "withdraw", shutil.copytree(reference, tmp_path / "can"), "site-1", code=2
    )

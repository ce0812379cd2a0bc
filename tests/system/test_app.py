"""A person at a deployed site, in a real browser, from an inbox to the next model."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.federation import Federation, wait_for
from server_app.cli.main import execute
from tests import support
from tests.support.app import browser

SETTINGS = "data.source=folders data.path=null federation.sites=2 federation.wait=200 tasks.count=1"
HEAD = "method.name=closed-form method.shrinkage=10 federation.secure_sums=true"


def answer_for(page, picture):
    page.click("text=Try")
    page.set_input_files("#files", picture)
    return page.locator("#try-results .name").first


@pytest.mark.slow
def test_labels_from_the_page_reach_the_next_model_and_that_reaches_the_page(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    images = support.write_folders(root / "north/images", ["red", "green"], train=60, test=0)
    support.write_folders(root / "south/images", ["red", "green"], train=60, test=0, seed=1)
    wrong = [images / f"train/green/wrong-{number}.png" for number in range(7)]
    for number, path in enumerate(wrong):
        (images / f"train/red/00{number}.png").rename(path)
    support.write_class(root / "north/inbox", support.pictures("blue", 12))
    support.write_class(root / "new", support.pictures("blue", 1, seed=4))
    expect.set_options(timeout=120_000)

    with Federation(root) as federation, browser() as page:
        federation.set_up(["north", "south"])
        federation.start_site("north")
        federation.start_site("south")
        federation.call("server", "run", *SETTINGS.split(), *HEAD.split(), config=config)
        app = federation.shell("north", "app", "exec can-flower app kits/north --inbox inbox --port 0")
        wait_for(lambda: "token=" in federation.log("north", "app"), "the page's address")
        page.goto(re.search(r"http://127\.0\.0\.1:\S+", federation.log("north", "app"))[0])
        expect(answer_for(page, root / "new/000.png")).to_have_text(re.compile("red|green"))

        page.click("nav >> text=Label")
        expect(page.locator("#inbox .card")).to_have_count(12)
        page.keyboard.type("acblue\n")
        expect(page.locator("#inbox")).to_contain_text("Nothing to label")

        page.click("nav >> text=Review")
        expect(page.locator("#review-progress")).to_be_empty()
        page.reload()
        for left in range(len(wrong), 0, -1):
            expect(page.locator("#review-summary")).to_contain_text(f"{left} label")
            page.locator(".case", has_text="wrong-").first.get_by_text("Change to “red”").click()
        wait_for(lambda: not any(path.exists() for path in wrong), "the corrections")

        said = federation.call("server", "extend")
        assert re.search(r"Changed: \d+ added, [5-7] corrected", said) and "Every site has the model" in said
        expect(page.locator("#toast")).to_have_text("A new model has arrived.")
        expect(answer_for(page, root / "new/000.png")).to_have_text("blue")
        page.click("nav >> text=Site")
        expect(page.locator("#panels")).to_contain_text("Received a model with 3 classes.")
        expect(page.locator("#panels")).to_contain_text("Sent the corrections and erasures, as sums, masked")

        # An edit asks no site, and one that is away gets it when it is back.
        federation.kill("south", "join")
        assert execute(["classes", str(federation.out), "rename", "blue", "navy"]) == 0
        expect(page.locator("#classes option[value=navy]")).to_have_count(1)
        assert support.weights(federation.kit("south")) != support.weights(federation.out)
        federation.start_site("south")
        wait_for(lambda: support.weights(federation.kit("south")) == support.weights(federation.out), "south's model")

        app.terminate()
        assert app.wait(60) == 0
        expect(page.locator("#offline")).to_contain_text("does not answer")

"""The page in Chromium. tests/system/test_app.py goes the whole way at a deployed site."""

from playwright.sync_api import expect

from server_app.editing import classes
from tests.support.app import App, browser

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_keyboard_labels_a_group_and_undoes_it_and_names_stay_text(root):
    classes.rename(root / "run", "blue", MARKUP)
    (root / "inbox/007.png").rename(root / f"inbox/{MARKUP}.png")
    expect.set_options(timeout=30_000)
    requests = []

    with App(root / "run", root / "data", root / "inbox").settle().served() as address, browser() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{address}#label")
        expect(page.locator("#inbox .card")).to_have_count(8)
        expect(page.locator("#inbox .file", has_text=MARKUP)).to_have_count(1)
        expect(page.locator("#inbox .name", has_text=MARKUP)).to_have_count(8)

        page.click("#unknown")
        expect(page.locator("#inbox .card")).to_have_count(6)
        page.keyboard.type("gcpink")
        expect(page.locator("#assign")).to_have_text("Start the class “pink”")
        assert len(list((root / "inbox").iterdir())) == 8, "nothing is labelled before it is confirmed"
        page.keyboard.press("Enter")
        expect(page.locator("#inbox-count")).to_have_text("2")
        assert len(list((root / "data/train/pink").iterdir())) == 6

        expect(page.locator("#inbox .card")).to_have_count(0)
        page.keyboard.press("u")
        expect(page.locator("#inbox .card")).to_have_count(6)
        assert not (root / "data/train/pink").exists()

        page.click("text=Site")
        expect(page.locator("td", has_text=MARKUP)).to_have_count(1)
        assert not page.locator("img[src=x]").count()

    assert all(url.startswith((address.partition("?")[0], "blob:")) for url in requests)

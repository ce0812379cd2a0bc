"""`can-flower app` in this process, and a browser to look at it."""

import os
import socket
import threading
from contextlib import contextmanager

import uvicorn
from playwright.sync_api import sync_playwright
from starlette.testclient import TestClient

from benchmarks.federation import wait_for
from client_app.web import views
from client_app.web.guard import Guard
from client_app.web.serving import application
from server_app.cli.web import open_desk
from tests import support

TOKEN = "open-sesame"
QUIET = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--no-proxy-server"]


class App:
    """Nothing happens in the background: ``settle`` does that work."""

    def __init__(self, place, data=None, inbox=None):
        self.desk, kit = open_desk(place, data, inbox)
        self.guarded = Guard(application(self.desk, kit), TOKEN)
        self.client = TestClient(self.guarded, "http://127.0.0.1:8700", headers={"authorization": f"Bearer {TOKEN}"})

    def settle(self):
        self.desk.models.follow()
        while any(place["pending"] for place in views.state(self.desk)["places"].values()):
            self.desk.work()
        return self

    def get(self, route, **parameters):
        return self.settle().client.get(route, params=parameters).raise_for_status().json()

    def ids(self, place):
        """The ids of a place's pictures, by path."""
        return {each.path: each.id for each in self.desk.visit()[0].pictures[place].values()}

    def decide(self, kind, labels):
        ids = self.ids("inbox") | self.ids("train")
        return self.client.post("/page/decide", json={"kind": kind, "labels": {ids[p]: labels[p] for p in labels}})

    def undo(self):
        return self.client.post("/page/undo", json={"number": self.get("/page/state")["last"]["number"]})

    @contextmanager
    def served(self):
        """Yield the page's address, on a port of loopback."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = uvicorn.Server(uvicorn.Config(self.guarded, ws="none", log_level="error"))
            threading.Thread(target=server.run, args=([listener],), daemon=True).start()
            wait_for(lambda: server.started, "the app")
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={TOKEN}"
            finally:
                server.should_exit = True


@contextmanager
def browser():
    """Yield a page of Chromium, which can reach no host but this one. An error in the page's script fails the test."""
    faults = []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=support.program("chromium"), args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        page = chromium.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
        chromium.close()
    assert not faults

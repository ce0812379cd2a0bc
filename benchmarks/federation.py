"""A real SuperLink and SuperNodes, started by the commands in docs/deployment.md."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).parent.parent
GUIDE = (ROOT / "docs" / "deployment.md").read_text()
BLOCKS = dict(re.findall(r"<!-- block: (\S+) -->\n```sh\n(.*?)```", GUIDE, re.DOTALL))


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def wait_for(condition: Callable[[], object], what: str, seconds: float = 400) -> None:
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"Gave up waiting for {what}"
        time.sleep(0.1)


def marked(mark: str) -> list[psutil.Process]:
    """The processes that inherited this mark, even those that left their parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("CAN_FLOWER_TEST", "").startswith(mark) and process.status() != "zombie":
                found.append(process)
    return found


def kill_marked(mark: str) -> None:
    while processes := marked(mark):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


class Federation:
    """With ``isolated``, each host is a network namespace with one link, to a bridge in the server's."""

    def __init__(self, root: Path, *, isolated: bool = False) -> None:
        self.root, self.isolated = root, isolated
        self.namespaces: dict[str, str] = {}
        self.out = root / "run"
        self.variables = {
            "SERVER": "10.231.0.1" if isolated else "127.0.0.1",
            "LISTEN": "0.0.0.0" if isolated else "127.0.0.1",
            "PORT": free_port(),
            "RUN": str(self.out),
            "DEVICE": "cpu",
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        kill_marked(f"{self.root}/")
        for namespace in self.namespaces.values():
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def ip(self, host: str, command: str) -> None:
        subprocess.run(["ip", "-n", self.namespaces[host], *command.split()], check=True)

    def add_host(self, host: str) -> None:
        (self.root / host / "keys").mkdir(parents=True)
        if not self.isolated:
            return
        self.namespaces[host] = f"can-flower-{os.getpid()}-{host}"
        subprocess.run(["ip", "netns", "add", self.namespaces[host]], check=True)
        self.ip(host, "link set lo up")
        if host == "server":
            self.ip(host, "link add name wire type bridge")
        else:
            self.ip("server", f"link add name {host} type veth peer name wire netns {self.namespaces[host]}")
            self.ip("server", f"link set dev {host} master wire up")
        self.ip(host, f"address add 10.231.0.{len(self.namespaces)}/24 dev wire")
        self.ip(host, "link set dev wire up")

    def start(self, host: str, block: str, script: str = "{}", **variables: str) -> subprocess.Popen[bytes]:
        """Run a block of the guide on a host. ``script`` may wrap it."""
        home = self.root / host
        environment = {**os.environ, **self.variables, **variables, "CAN_FLOWER_TEST": f"{home}/{block}/"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment |= {"SITE": host, "NODE_PORT": free_port(), "FLWR_HOME": str(home / "flwr")}
        environment |= {"KEYS": str(home / "keys"), "DATA": str(home / "data"), "STATE": str(home / "state")}
        prefix = ["ip", "netns", "exec", self.namespaces[host]] if self.isolated else []
        with (home / f"{block}.log").open("ab") as log:
            command = [*prefix, "bash", "-ec", script.replace("{}", BLOCKS[block])]
            return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)

    def call(self, host: str, block: str, script: str = "{}", **variables: str) -> None:
        assert self.start(host, block, script, **variables).wait(900) == 0, self.log(host, block)

    def kill(self, host: str, block: str) -> None:
        kill_marked(f"{self.root / host}/{block}/")

    def log(self, host: str, block: str) -> str:
        return (self.root / host / f"{block}.log").read_text(errors="replace")

    def set_up(self, sites: Sequence[str], strangers: Sequence[str] = ()) -> None:
        """Steps 2 to 5. The keys of ``strangers`` never reach the server."""
        self.add_host("server")
        self.call("server", "certificates")
        for site in [*sites, *strangers]:
            self.add_host(site)
            self.call(site, "site-key")
            shutil.copy(self.root / "server/keys/ca.crt", self.root / site / "keys")
            if site in sites:
                shutil.copy(self.root / site / "keys" / f"{site}.pub", self.root / "server/keys/sites")
        self.start_link()

    def start_link(self) -> None:
        (self.root / "server/superlink.log").unlink(missing_ok=True)
        self.start("server", "superlink")
        wait_for(lambda: "Uvicorn running" in self.log("server", "superlink"), "the SuperLink")
        self.call("server", "register")

    def start_site(self, site: str, *, worker: bool = True) -> None:
        """The SuperNode restarts whenever it exits, as under systemd."""
        loop = "while true; do\n" + BLOCKS["supernode"].rstrip() + " || sleep 5\ndone"
        if worker:
            (self.root / site / "worker.log").unlink(missing_ok=True)
            self.start(site, "worker")
            wait_for(lambda: "listening" in self.log(site, "worker"), "the worker")
        self.start(site, "supernode", loop if worker else re.sub(" worker='.*?'", "", loop))

    def stop_site(self, site: str) -> None:
        """As systemd does it. A SuperNode that signs off can come back at once; a killed one waits a minute."""
        nodes = [
            each
            for each in marked(f"{self.root / site}/supernode/")
            if "flower-supernode" in each.name() + " ".join(each.cmdline()[:2])
        ]
        for node in nodes:
            node.terminate()
        psutil.wait_procs(nodes, timeout=30)
        kill_marked(f"{self.root / site}/")

    def server_processes(self) -> list[psutil.Process]:
        found = marked(f"{self.root}/server/superlink/")
        return [process for process in found if any("flwr-serverapp" in word for word in process.cmdline())]

    def checkpoint(self) -> tuple[int | None, int | None]:
        path = self.out / "checkpoint.json"
        checkpoint = json.loads(path.read_text()) if path.exists() else {}
        return checkpoint.get("task"), checkpoint.get("round")

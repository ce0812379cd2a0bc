"""A real SuperLink and SuperNodes, started by the commands in README.md and docs/guide/deployment.md."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md").read_text() + (ROOT / "docs/guide/deployment.md").read_text()
BLOCKS = dict(re.findall(r"<!-- block: (\S+) -->\n```sh\n(.*?)```", PAGES, re.DOTALL))
COMMANDS = {line.split()[1]: shlex.join(shlex.split(line, comments=True)) for line in BLOCKS["deployment"].splitlines()}
COMMANDS |= {"resume": COMMANDS["extend"].replace("extend", "resume"), "flwr": BLOCKS["flwr"].strip()}
BY_HAND = BLOCKS["by-hand"].replace("\\\n", "").splitlines()
COMMANDS |= zip(("superlink", "address", "register", "worker", "supernode"), BY_HAND, strict=True)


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
    """Each host has a folder with its own kit alone, and a site's images in ``images/``.

    With ``isolated``, each host is also a network namespace with one link, to a bridge in the server's.
    """

    def __init__(self, root: Path, *, isolated: bool = False) -> None:
        self.root, self.isolated = root, isolated
        self.namespaces: dict[str, str] = {}
        self.processes: dict[tuple[str, str], subprocess.Popen[bytes]] = {}
        self.out, self.port = root / "run", free_port()
        self.address = f"{'10.231.0.1' if isolated else '127.0.0.1'}:{self.port}"
        self.variables = {"OMP_NUM_THREADS": "1"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        kill_marked(f"{self.root}/")
        for namespace in self.namespaces.values():
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def ip(self, host: str, command: str) -> None:
        subprocess.run(["ip", "-n", self.namespaces[host], *command.split()], check=True)

    def kit(self, host: str) -> Path:
        return self.root / host / "kits" / host

    def add_host(self, host: str) -> None:
        (self.root / host / "kits").mkdir(parents=True, exist_ok=True)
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

    def shell(self, host: str, name: str, script: str, folder: Path | None = None) -> subprocess.Popen[bytes]:
        """Run a script on a host. ``name`` is that of its log, and marks its processes."""
        home = self.root / host
        environment = {**os.environ, **self.variables, "CAN_FLOWER_TEST": f"{home}/{name}/"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment |= {"KIT": str(self.kit(host)), "FLWR_HOME": str(self.kit(host) / "flwr"), "RUN": str(self.out)}
        environment |= {"SERVER": self.address, "PORT": self.port, "NODE_PORT": free_port(), "SITE": host}
        environment |= {"DATA": str(home / "images"), "STATE": str(home / "state")}
        prefix = ["ip", "netns", "exec", self.namespaces[host]] if self.isolated else []
        with (home / f"{name}.log").open("wb") as log:
            command = [*prefix, "bash", "-ec", script]
            process = subprocess.Popen(command, cwd=folder or home, env=environment, stdout=log, stderr=log)
        self.processes[host, name] = process
        return process

    def start(self, host: str, name: str, *words: object, config: object = "folders") -> subprocess.Popen[bytes]:
        """Run a command of the docs, with this federation's names in place of the example's, and more ``words``."""
        command = COMMANDS[name]
        own = {"fl.example.org:8000": self.address, "kits/north": f"kits/{host}", "dinov2": config}
        own |= {"runs/birds": self.out, "0.0.0.0": "0.0.0.0" if self.isolated else "127.0.0.1"}
        for example, value in own.items():
            command = command.replace(f" {example}", f" {shlex.quote(str(value))}")
        script = f"{command} {shlex.join(map(str, words))}"
        return self.shell(host, name, script, ROOT if "scripts/" in command else None)

    def call(self, host: str, name: str, *words: object, code: int = 0, config: object = "folders") -> str:
        """Returns what the command printed."""
        assert self.start(host, name, *words, config=config).wait(900) == code, self.log(host, name)
        return self.log(host, name)

    def flower_run(self, action: str, config: object, overrides: str, folder: Path = ROOT) -> str:
        """``flwr run`` on the app in ``folder``."""
        self.variables |= {"ACTION": action, "CONFIG": str(config), "OVERRIDES": overrides}
        command = COMMANDS["flwr"].replace("run . ", f"run {shlex.quote(str(folder))} ")
        assert self.shell("server", "flwr", command, ROOT).wait(900) == 0, self.log("server", "flwr")
        return self.log("server", "flwr")

    def running(self, host: str, name: str = "") -> list[psutil.Process]:
        return marked(f"{self.root / host}/{name}{'/' * bool(name)}")

    def kill(self, host: str, name: str) -> None:
        kill_marked(f"{self.root / host}/{name}/")

    def log(self, host: str, name: str) -> str:
        return (self.root / host / f"{name}.log").read_text(errors="replace")

    def status(self) -> dict[str, Any]:
        return json.loads(self.call("server", "status", "--json"))

    def set_up(self, sites: Sequence[str]) -> None:
        """Write the kits, hand them out, and start the server."""
        self.add_host("server")
        command = COMMANDS["federation"].replace("fl.example.org:8000", self.address)
        assert self.shell("server", "init", command.replace("north,south,west", ",".join(sites))).wait(60) == 0
        for site in sites:
            self.add_host(site)
            shutil.move(self.root / "server/kits" / site, self.kit(site))
        self.start_server()

    def start_server(self) -> None:
        self.start("server", "serve")
        wait_for(lambda: "Serving" in self.log("server", "serve"), "the server", 120)

    def start_site(self, site: str, device: str = "cpu") -> None:
        self.start(site, "join", "--device", device)

    def checkpoint(self) -> tuple[int | None, int | None]:
        path = self.out / "checkpoint.json"
        checkpoint = json.loads(path.read_text()) if path.exists() else {}
        return checkpoint.get("task"), checkpoint.get("round")


class StockFederation(Federation):
    """Flower's own SuperLink and SuperNodes, started by hand."""

    def start_server(self) -> None:
        self.start("server", "superlink")
        wait_for(lambda: "Uvicorn running" in self.log("server", "superlink"), "the SuperLink")
        self.call("server", "address")
        self.call("server", "register")

    def start_site(self, site: str, device: str = "cpu", *, worker: bool = False) -> None:
        command = COMMANDS["supernode"].replace("device='auto'", f"device='{device}'")
        if worker:
            self.start(site, "worker")
            wait_for(lambda: "listening" in self.log(site, "worker"), "the worker")
        self.shell(site, "supernode", command if worker else re.sub(" worker='.*?'", "", command), ROOT)

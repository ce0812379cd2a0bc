"""A real SuperLink and SuperNodes, started by the commands in docs/deployment.md."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time

import psutil

from tests import support

GUIDE = (support.ROOT / "docs" / "deployment.md").read_text()
BLOCKS = dict(re.findall(r"<!-- block: (\S+) -->\n```sh\n(.*?)```", GUIDE, re.DOTALL))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def wait_for(condition, what, seconds=400):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"Gave up waiting for {what}"
        time.sleep(0.1)
    return result


def marked(mark):
    """The processes that inherited this mark from a test, even those that left their parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("CAN_FLOWER_TEST", "").startswith(mark) and process.status() != "zombie":
                found.append(process)
    return found


def kill_marked(mark):
    while processes := marked(mark):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


class Federation:
    """With ``isolated``, each host is a network namespace with one link, to a bridge in the server's."""

    def __init__(self, root, *, isolated=False):
        support.program("openssl"), support.program("ssh-keygen")
        self.root, self.isolated, self.namespaces = root, isolated, {}
        self.out = root / "run"
        self.variables = {
            "SERVER": "10.231.0.1" if isolated else "127.0.0.1",
            "LISTEN": "0.0.0.0" if isolated else "127.0.0.1",
            "PORT": free_port(),
            "RUN": str(self.out),
            "DEVICE": "cpu",
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(f"{self.root}/")
        for namespace in self.namespaces.values():
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def ip(self, host, command):
        subprocess.run([support.program("ip"), "-n", self.namespaces[host], *command.split()], check=True)

    def add_host(self, host):
        (self.root / host / "keys").mkdir(parents=True)
        if not self.isolated:
            return
        self.namespaces[host] = f"can-flower-{os.getpid()}-{host}"
        subprocess.run([support.program("ip"), "netns", "add", self.namespaces[host]], check=True)
        self.ip(host, "link set lo up")
        if host == "server":
            self.ip(host, "link add name wire type bridge")
        else:
            self.ip("server", f"link add name {host} type veth peer name wire netns {self.namespaces[host]}")
            self.ip("server", f"link set dev {host} master wire up")
        self.ip(host, f"address add 10.231.0.{len(self.namespaces)}/24 dev wire")
        self.ip(host, "link set dev wire up")

    def start(self, host, block, script="{}", **variables):
        """Run a block of the guide on a host. ``script`` may wrap it."""
        home = self.root / host
        environment = {**os.environ, **self.variables, **variables, "CAN_FLOWER_TEST": f"{home}/{block}/"}
        environment |= {"SITE": host, "NODE_PORT": free_port(), "FLWR_HOME": str(home / "flwr")}
        environment |= {"KEYS": str(home / "keys"), "DATA": str(home / "data"), "STATE": str(home / "state")}
        prefix = ["ip", "netns", "exec", self.namespaces[host]] if self.isolated else []
        with (home / f"{block}.log").open("ab") as log:
            command = [*prefix, "bash", "-ec", script.replace("{}", BLOCKS[block])]
            return subprocess.Popen(command, cwd=support.ROOT, env=environment, stdout=log, stderr=log)

    def call(self, host, block, script="{}", **variables):
        assert self.start(host, block, script, **variables).wait(900) == 0, self.log(host, block)

    def kill(self, host, block):
        kill_marked(f"{self.root / host}/{block}/")

    def log(self, host, block):
        return (self.root / host / f"{block}.log").read_text(errors="replace")

    def set_up(self, sites, strangers=()):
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

    def start_link(self):
        (self.root / "server/superlink.log").unlink(missing_ok=True)
        self.start("server", "superlink")
        wait_for(lambda: "Uvicorn running" in self.log("server", "superlink"), "the SuperLink")
        self.call("server", "register")

    def start_site(self, site, *, worker=True):
        """The SuperNode restarts whenever it exits, as under systemd."""
        loop = "while true; do\n" + BLOCKS["supernode"].rstrip() + " || sleep 5\ndone"
        if worker:
            (self.root / site / "worker.log").unlink(missing_ok=True)
            self.start(site, "worker")
            wait_for(lambda: "listening" in self.log(site, "worker"), "the worker")
        self.start(site, "supernode", loop if worker else re.sub(" worker='.*?'", "", loop))

    def server_processes(self):
        found = marked(f"{self.root}/server/superlink/")
        return [process for process in found if any("flwr-serverapp" in word for word in process.cmdline())]

    def checkpoint(self):
        path = self.out / "checkpoint.json"
        checkpoint = json.loads(path.read_text()) if path.exists() else {}
        return checkpoint.get("task"), checkpoint.get("round")

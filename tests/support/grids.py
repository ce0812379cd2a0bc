"""In-process Grids that record, fail or stand for deployed hosts."""

from collections import defaultdict

from can_flower.hosting import keys
from can_flower.hosting.peers import PeerList
from can_flower.messages import decode
from client_app.site import process_cache
from server_app.runtimes.in_process import InProcessGrid
from tests import support

SITES = ["north", "south", "west"]


class Killed(BaseException):
    pass


class Recording(InProcessGrid):
    def __init__(self):
        super().__init__()
        self.traffic = []

    def deliver(self, message):
        reply = super().deliver(message)
        self.traffic += [message, reply]
        return reply


class Counting(InProcessGrid):
    """``waits`` has what a site waited for on the pretend GPUs, for each message, by exchange or under "round"."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus, self.waits = gpus, defaultdict(list)

    def deliver(self, message):
        before, envelope = len(self.gpus.waits), decode(message.content)[1]
        reply = super().deliver(message)
        self.waits["round" if envelope["round"] else envelope["exchange"]].append(self.gpus.waits[before:])
        return reply


class Hosts(InProcessGrid):
    """``event(site, task, round)`` runs after a site's work on a round. If it is true, the reply is lost."""

    def __init__(self, root, sites=SITES):
        super().__init__({})
        self.root, self.event = root, lambda *_: False
        for site in sites:
            self.start(site)

    def start(self, site, node=None):
        if not (data := self.root / site / "data").exists():
            support.write_folders(data, ["red", "green", "blue", "pink"], train=8, test=0, seed=ord(site[0]))
        config = {"name": site, "data": str(data), "state": str(self.root / site / "state"), "device": "cpu"}
        config |= self._kit(site)
        self.nodes[node or max(self.nodes, default=1) + 1] = config

    def _kit(self, site):
        """A key, and a list that admits this site alone. The others show their own admissions."""
        (folder := self.root / ".kits").mkdir(exist_ok=True)
        signer, key, peers = folder / "signer", folder / f"{site}.key", folder / f"{site}.json"
        for path in (path for path in (signer, key) if not path.exists()):
            keys.write_private(path, keys.new_key())
        peers.write_bytes(
            PeerList.signed(keys.read_private(signer), {site: keys.read_private(key).public_key()}).as_bytes()
        )
        return {"key": str(key), "peers": str(peers)}

    def deliver(self, message):
        process_cache.clear()  # Every message has a new process.
        reply, envelope = super().deliver(message), decode(message.content)[1]
        lost = envelope["round"] and self.event(envelope["site"], len(envelope["history"]), envelope["round"])
        return None if lost else reply

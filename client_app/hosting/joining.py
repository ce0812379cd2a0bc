"""`can-flower join`: a SuperNode that answers with the code installed here, and is started again when it ends."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context, Message

from can_flower.console import say, warn
from can_flower.errors import InputError, RefusalError
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.flower.supernode import run_supernode
from can_flower.hosting.greeting import Greeting, release
from can_flower.hosting.kit import Kit
from can_flower.hosting.peers import PeerList
from can_flower.hosting.supervisor import supervise
from can_flower.storage.files import write_atomically
from can_flower.storage.instructions import INSTRUCTIONS, Instructions
from client_app.app import app
from client_app.guard import outbound
from client_app.hosting.checks import RejectedError, ReplacedError, UnreachableError, check_images, check_server
from client_app.site import decoded
from client_app.site.node import Node

SECONDS_FOR_A_NEW_SERVER = 10
SECONDS_BETWEEN_TRIES = 2
SECONDS_BETWEEN_CLEARINGS = 3600
JOINED = "joined"
"""In the state folder: the address at which the site last found its server."""
REPLACED = "replaced"
"""In the state folder of a host whose place another has taken. Started again, it would take that place back."""


def join(kit: Kit, key_file: Path | None, options: dict[str, Any]) -> None:
    """Check the kit, and keep a SuperNode running from a process without torch. ``options`` go in the node config."""
    own = {"name": kit.name, "policy": str(kit.path / files.POLICY), "audit": str(kit.path / files.AUDIT)}
    config = {"state": str(kit.path / files.STATE)} | options | own
    Node.parse(config, "--")
    if not Path(config["data"]).is_dir():
        raise InputError(f"--data: {config['data']} is not a folder.")
    if not (key_file or (kit.path / files.SITE_KEY).exists()):
        raise InputError(f"{kit.path} has no key. Put the site's own there as {files.SITE_KEY}, or name it with --key.")
    key_file = key_file or kit.path / files.SITE_KEY
    key = keys.read_private(key_file)
    if key_file.stat().st_mode & 0o077:
        warn(f"Other users may read {key_file}. Run chmod 600 on it.")
    kit.trust()
    config["key"] = str(key_file)
    if (kit.path / files.PEERS).exists():
        config["peers"] = str(kit.path / files.PEERS)
        PeerList.read(kit.path / files.PEERS)
    else:
        warn(
            f"{kit.path} has no {files.PEERS}, so unless its policy lists `peers` this site takes the server's word "
            "for the other sites' masking keys, and shares no noise. `can-flower federation peers` writes one."
        )
    if (mark := Path(config["state"]) / REPLACED).exists():
        raise InputError(f"Another host has taken this one's place as {kit.name}. {_way_back(mark)}")
    with kit.lock("join"):
        if (state := Path(config["state"])) != kit.state_folder():
            write_atomically(kit.path / files.STATE_ELSEWHERE, str(state).encode())
        write_atomically(kit.path / files.DATA_FOLDER, config["data"].encode())
        if (instructions := Instructions(state / INSTRUCTIONS)).come_back():
            say(f"{kit.name} had left, and now offers its pictures again.")
        elif instructions.is_away:
            say(f"{kit.name} is leaving. It offers no picture, and the next extend takes out those that it gave.")
        supervise({"SuperNode": JoinedSite(kit, key, config).run})


@dataclass
class JoinedSite:
    """What one `join` keeps through the restarts of its SuperNode."""

    kit: Kit
    key: keys.PrivateKey
    config: dict[str, Any]
    instance: str = field(default_factory=lambda: secrets.token_hex(16))
    started: float = field(default_factory=time.monotonic)
    release: str = field(default_factory=release)

    def run(self, restarts: int) -> None:
        """Check the host on the first start, reach the server, and then answer its messages."""
        if not restarts:
            self._check_host()
        import client_app.dispatch  # noqa: F401, so that the first message does not wait for torch
        from client_app.hosting.receiving import keep_receiving

        self._reach_server(patient=restarts > 0)
        threading.Thread(target=self._clear_abandoned, daemon=True).start()
        state = Path(self.config["state"])
        threading.Thread(target=keep_receiving, args=(self.kit, self.key, state), daemon=True).start()
        say(f"{self.kit.name} has joined {self.kit.address}, and waits for work.")
        run_supernode(str(self.kit.address), self.kit.authority(), self.key, self.config, answer)

    def _clear_abandoned(self) -> None:
        while True:
            decoded.clear_abandoned(Path(self.config["state"]))
            time.sleep(SECONDS_BETWEEN_CLEARINGS)

    def _check_host(self) -> None:
        from can_flower.training.compute import choose_device
        from client_app.guard.peers import own_fingerprint
        from client_app.guard.policy import read_policy

        read_policy(Path(self.config["policy"]))
        check_images(Path(self.config["data"]))
        choose_device(self.config.get("device", "auto"))
        try:
            say(f"The fingerprint of {self.kit.name}'s masking key is {own_fingerprint(Path(self.config['state']))}.")
        except OSError as error:
            raise InputError(f"Cannot use the state folder {self.config['state']}: {error.strerror}.") from None

    def _reach_server(self, *, patient: bool) -> None:
        """Greet the server until it accepts the site, and warn once of each kind of fault.

        Unless it is ``patient``, it stops at any fault, except that a server which was found before is waited for.
        """
        record = Path(self.config["state"]) / JOINED
        address = str(self.kit.address).encode()
        known = record.is_file() and record.read_bytes() == address
        deadline = time.monotonic() + SECONDS_FOR_A_NEW_SERVER
        warned: set[type[InputError]] = set()
        while True:
            hello = Greeting(instance=self.instance, age=time.monotonic() - self.started, release=self.release)
            try:
                check_server(self.kit, self.key, hello)
                break
            except ReplacedError as error:
                write_atomically(mark := record.with_name(REPLACED), b"")
                raise ReplacedError(f"{error} {_way_back(mark)}") from None
            except RejectedError:
                raise
            except InputError as error:
                may_come = isinstance(error, UnreachableError) and (known or time.monotonic() < deadline)
                if not (patient or may_come):
                    raise
                if type(error) not in warned:
                    warned.add(type(error))
                    warn(f"{error} Trying again.")
            time.sleep(SECONDS_BETWEEN_TRIES)
        if not known:
            write_atomically(record, address)


def _way_back(mark: Path) -> str:
    return f"To use this host again, stop the other and delete {mark}."


def answer(message: Message, context: Context) -> Message:
    """Call the ClientApp. A message of a kind that it does not know is refused, and does not end the site."""
    try:
        return app(message, context)
    except ValueError:
        refusal = RefusalError("it answers only the messages of can-flower.")
        kind = message.metadata.message_type
        return Message(outbound.failure(dict(context.node_config), refusal, kind), reply_to=message)

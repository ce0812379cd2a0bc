"""A site's resident worker, which keeps torch, the model and the images loaded, and how a message reaches it.

A stock SuperNode starts a new process for each message, and importing torch there can take longer than the round.
So that process only passes the message on. Frames on the worker's socket are JSON and raw bytes; nothing is pickled.
"""

import json
import os
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from flwr.app import ConfigRecord, Error, Message, RecordDict

from can_flower.console import say, warn
from can_flower.errors import InputError
from can_flower.messages import Bundle, from_arrays, to_arrays
from client_app.guard import outbound

MAX_SOCKET_PATH = 100


def work(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    """Answer a message through the node's worker, or in this process if the node config names none."""
    if "worker" not in node:
        from client_app.dispatch import respond

        return respond(kind, content, node)
    try:
        with Client(str(Path(node["worker"]).expanduser()), "AF_UNIX") as connection:
            _send(connection, content, kind=kind, node=node)
            return _receive(connection)[0]
    except (OSError, EOFError) as error:
        reason = f"its worker at {node['worker']} is not running, or stopped in mid-message ({error!r})"
        return outbound.failure(node, ConnectionError(reason))


def serve(socket: Path) -> None:
    """Answer messages one at a time, for ever. Only this user can open the socket."""
    from client_app.dispatch import respond

    if len(bytes(socket)) > MAX_SOCKET_PATH:
        raise InputError(f"{socket} is too long for a socket; the limit is {MAX_SOCKET_PATH} bytes.")
    if socket.exists() and not socket.is_socket():
        raise InputError(f"{socket} exists and is not a socket.")
    os.umask(0o077)
    socket.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(f"{socket}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another worker is listening on {socket}.") from None
    socket.unlink(missing_ok=True)
    with lock, Listener(str(socket), "AF_UNIX", backlog=8) as listener:
        say(f"The worker is listening on {socket}.")
        while True:
            try:
                with listener.accept() as connection:
                    content, extras = _receive(connection)
                    if isinstance(content, RecordDict):
                        _send(connection, respond(extras["kind"], content, extras["node"]))
            except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
                warn(f"A handover broke off: {error!r}")


def reply_to(message: Message, result: RecordDict | Error) -> Message:
    return Message(error=result, reply_to=message) if isinstance(result, Error) else Message(result, reply_to=message)


def _send(connection: Connection, item: RecordDict | Error, **extras: Any) -> None:
    if isinstance(item, Error):
        connection.send_bytes(json.dumps({"error": [item.code, item.reason]}).encode())
        return
    bundles = from_arrays(item.array_records["bundles"])
    frame = {"header": dict(item.config_records["header"]), "bundles": list(bundles), "extras": extras}
    connection.send_bytes(json.dumps(frame).encode())
    for bundle in bundles.values():
        connection.send_bytes(bundle.data)


def _receive(connection: Connection) -> tuple[RecordDict | Error, dict[str, Any]]:
    frame = json.loads(connection.recv_bytes())
    if "error" in frame:
        return Error(*frame["error"]), {}
    bundles = {name: Bundle(connection.recv_bytes()) for name in frame["bundles"]}
    return RecordDict({"header": ConfigRecord(frame["header"]), "bundles": to_arrays(bundles)}), frame["extras"]

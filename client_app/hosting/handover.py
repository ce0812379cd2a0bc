"""Handing a message to the site's resident worker, if it has one. This side imports no torch.

A SuperNode starts a new process for each message, and importing torch there can take
longer than the round. Frames on the worker's socket are JSON and raw bytes; nothing is pickled.
"""

import json
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict

from can_flower.messages import Bundle, from_arrays, to_arrays
from client_app.guard import outbound


def work(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    if "worker" not in node:
        from client_app.dispatch import respond

        return respond(kind, content, node)
    try:
        with Client(str(Path(node["worker"]).expanduser()), "AF_UNIX") as connection:
            send(connection, content, kind=kind, node=node)
            return receive(connection)[0]
    except (OSError, EOFError) as error:
        reason = f"its worker at {node['worker']} is not running, or stopped in mid-message ({error!r})"
        return outbound.failure(node, ConnectionError(reason))


def reply_to(message: Message, result: RecordDict | Error) -> Message:
    return Message(error=result, reply_to=message) if isinstance(result, Error) else Message(result, reply_to=message)


def send(connection: Connection, item: RecordDict | Error, **extras: Any) -> None:
    if isinstance(item, Error):
        connection.send_bytes(json.dumps({"error": [item.code, item.reason]}).encode())
        return
    bundles = from_arrays(item.array_records["bundles"])
    frame = {"header": dict(item.config_records["header"]), "bundles": list(bundles), "extras": extras}
    connection.send_bytes(json.dumps(frame).encode())
    for bundle in bundles.values():
        connection.send_bytes(bundle.data)


def receive(connection: Connection) -> tuple[RecordDict | Error, dict[str, Any]]:
    frame = json.loads(connection.recv_bytes())
    if "error" in frame:
        return Error(*frame["error"]), {}
    bundles = {name: Bundle(connection.recv_bytes()) for name in frame["bundles"]}
    return RecordDict({"header": ConfigRecord(frame["header"]), "bundles": to_arrays(bundles)}), frame["extras"]

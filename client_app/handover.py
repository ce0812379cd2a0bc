"""Where a message's work is done."""

from typing import Any

from flwr.app import Error, RecordDict


def work(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    from client_app.handlers import respond

    return respond(kind, content, node)

"""A site's resident worker: one process that keeps torch, the model and the images warm."""

import os
from multiprocessing.connection import Connection, Listener
from pathlib import Path

from filelock import FileLock, Timeout
from flwr.app import RecordDict

from can_flower.console import say, warn
from can_flower.errors import InputError
from client_app.dispatch import respond
from client_app.hosting import handover

LONGEST_SOCKET_PATH = 100


def answer_one(connection: Connection) -> None:
    content, extras = handover.receive(connection)
    if isinstance(content, RecordDict):
        handover.send(connection, respond(extras["kind"], content, extras["node"]))


def serve(socket: Path) -> None:
    """Answer messages one at a time, for ever. Only this user can open the socket."""
    if len(bytes(socket)) > LONGEST_SOCKET_PATH:
        raise InputError(f"{socket} is too long for a socket; the limit is {LONGEST_SOCKET_PATH} bytes.")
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
                    answer_one(connection)
            except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
                warn(f"A handover broke off: {error!r}")

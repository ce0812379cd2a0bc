"""Processes that play sites beside the one that runs the server, so that an in-process run uses every core."""

import sys
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from subprocess import Popen
from typing import Any

import psutil
from flwr.app import Message

from can_flower.config import Settings, is_own_backbone
from can_flower.console import warn
from can_flower.data.resources import memory_limit
from can_flower.training.compute import Compute, parallel_sites
from client_app.hosting import handover
from client_app.hosting.worker import answer_one
from server_app.methods import METHODS
from server_app.runtimes import child

HELPER_BYTES = 2 * 2**30
"""The free memory that each helper needs in order to be started."""


def helper_count(settings: Settings, compute: Compute) -> int:
    """None where the user chose the threads, or has code of their own, which a debugger or a script may be watching."""
    own_code = settings.method["name"] not in METHODS or is_own_backbone(settings.model.name)
    if compute.device.type != "cpu" or settings.training.threads or own_code:
        return 0
    wanted = parallel_sites(settings.training, settings.federation.sites) - 1
    free = min(psutil.virtual_memory().available, memory_limit() - HELPER_BYTES)  # A container has less than it sees.
    return max(0, min(wanted, free // HELPER_BYTES))


class Crew:
    """The messages that wait for a site, and who works on each. The caller takes its turn through ``next_own``.

    Who plays a site changes no result. Wanted messages go first. Of the others, no more are begun than there are
    players, so that large replies do not pile up.
    """

    def __init__(self, helpers: int, nodes: dict[int, dict[str, Any]]) -> None:
        self.nodes, self._ahead = nodes, helpers + 1
        self._changed = threading.Condition()
        self._waiting: dict[str, Message] = {}
        self._begun: dict[str, Message] = {}
        self._replies: dict[str, Message | None] = {}
        self._wanted: Collection[str] = ()
        self._dismissed = False
        self._helpers = [self._start() for _ in range(helpers)]

    def add(self, identifier: str, message: Message) -> None:
        with self._changed:
            self._waiting[identifier] = message

    def next_own(self, wanted: Collection[str]) -> tuple[str, Message] | None:
        """A message for the caller to work on, or ``None`` once all wanted replies are in."""
        with self._changed:
            self._wanted = wanted
            while any(each in self._waiting or each in self._begun for each in wanted):
                taken = self._take()
                self._changed.notify_all()
                if taken:
                    return taken
                self._changed.wait()
            return None

    def hand_in(self, identifier: str, reply: Message | None) -> None:
        with self._changed:
            del self._begun[identifier]
            self._replies[identifier] = reply
            self._changed.notify_all()

    def replies(self, identifiers: Iterable[str]) -> list[Message | None]:
        with self._changed:
            self._changed.notify_all()
            return [self._replies.pop(each, None) for each in identifiers]

    def dismiss(self) -> None:
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()
        for process, thread in self._helpers:
            with process:
                process.kill()
            thread.join()

    def _take(self) -> tuple[str, Message] | None:
        choice = [each for each in self._wanted if each in self._waiting]
        if not choice and len({*self._begun, *self._replies}.difference(self._wanted)) < self._ahead:
            choice = list(self._waiting)
        if not choice:
            return None
        self._begun[choice[0]] = self._waiting.pop(choice[0])
        return choice[0], self._begun[choice[0]]

    def _start(self) -> tuple[Popen[bytes], threading.Thread]:
        ours, theirs = Pipe()
        with theirs:
            options = {"pass_fds": [theirs.fileno()], "start_new_session": True}
            process = child.start([str(theirs.fileno())], child.PLAIN_OUTPUT, module=__name__, **options)
        thread = threading.Thread(target=self._feed, args=[ours], daemon=True)
        thread.start()
        return process, thread

    def _feed(self, connection: Connection) -> None:
        """A helper gets no message until it has imported torch, so a short run does not wait for that."""
        taken = None
        try:
            with connection, suppress(OSError, EOFError):
                connection.recv_bytes()
                while taken := self._next_for_helper():
                    self.hand_in(taken[0], self._ask(connection, taken[1]))
        finally:
            self._go_on_without_helper(taken[0] if taken else "")

    def _go_on_without_helper(self, last: str) -> None:
        with self._changed:
            if not self._dismissed:
                warn("A process that helped to play the sites has died, perhaps for lack of memory. The rest go on.")
            if last in self._begun:
                self._waiting[last] = self._begun.pop(last)
            self._changed.notify_all()

    def _next_for_helper(self) -> tuple[str, Message] | None:
        with self._changed:
            while not self._dismissed:
                if taken := self._take():
                    return taken
                self._changed.wait()
            return None

    def _ask(self, connection: Connection, message: Message) -> Message:
        node = self.nodes[message.metadata.dst_node_id]
        handover.send(connection, message.content, kind=message.metadata.message_type, node=node)
        return handover.reply_to(message, handover.receive(connection)[0])


def _help(connection: Connection) -> None:
    with suppress(OSError, EOFError):
        connection.send_bytes(b"ready")
        while True:
            answer_one(connection)


if __name__ == "__main__":
    child.end_with_parent()
    _help(Connection(int(sys.argv[1])))

"""The in-process runtime: a Flower Grid whose nodes are calls to the real ClientApp."""

import copy
import multiprocessing
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from can_flower.config import Settings, is_own_backbone
from can_flower.console import warn
from can_flower.data.resources import memory_limit
from can_flower.hosting import flower
from can_flower.methods.table import METHODS
from can_flower.training.compute import Compute, parallel_sites
from client_app.app import app
from client_app.site import process_cache
from server_app.runtimes.helpers import Helper
from server_app.training.runner import Runner

HELPER_BYTES = 2 * 2**30
"""The free memory that each helper needs in order to be started."""


@contextmanager
def open_grid(runner: Runner) -> Iterator[Grid]:
    """Yield a Grid in this process. Afterwards the caller has its memory and its current GPU back."""
    current = torch.cuda.current_device() if runner.compute.device.type == "cuda" else None
    helpers = helper_count(runner.settings, runner.compute)
    try:
        with closing(ParallelGrid(helpers)) if helpers else nullcontext(InProcessGrid()) as grid:
            yield grid
    finally:
        process_cache.clear()
        runner.compute.empty_cache()
        if current is not None:
            torch.cuda.set_device(current)


def helper_count(settings: Settings, compute: Compute) -> int:
    """Return how many helper processes the cores and the memory have room for.

    There are none if the user chose the threads, or has code of their own, which a debugger may be watching.
    A daemonic process, such as a worker of ``multiprocessing.Pool``, may not start any.
    """
    own_code = settings.method["name"] not in METHODS or is_own_backbone(settings.model.name)
    if compute.device.type != "cpu" or settings.training.threads or own_code:
        return 0
    if multiprocessing.current_process().daemon:
        return 0
    wanted = parallel_sites(settings.training, settings.federation.sites) - 1
    free = min(psutil.virtual_memory().available, memory_limit() - HELPER_BYTES)  # A container has less than it sees.
    return max(0, min(wanted, free // HELPER_BYTES))


class InProcessGrid(Grid):
    """The sites take turns in the calling thread. ``nodes`` has each node's config by id; the default is simulated."""

    run: Any = None

    def __init__(self, nodes: dict[int, dict[str, Any]] | None = None, client: ClientApp = app) -> None:
        flower.allow_messages()
        simulated: dict[str, Any] = {"partition-id": 0, "num-partitions": 1}
        self.nodes = {2: simulated} if nodes is None else nodes
        self.client = client
        self.unread: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = []
        for message in messages:
            identifiers.append(uuid.uuid4().hex)
            flower.set_identifier(message, identifiers[-1])
            self.unread[identifiers[-1]] = copy.deepcopy(message)
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Deliver these messages now. A site works only when its reply is wanted, so that no replies pile up."""
        replies = [self.deliver(self.unread.pop(each)) for each in message_ids if each in self.unread]
        return [copy.deepcopy(reply) for reply in replies if reply]

    def deliver(self, message: Message) -> Message | None:
        """Call the ClientApp, and keep its thread count and random state from leaking into the server's."""
        node, threads = message.metadata.dst_node_id, torch.get_num_threads()
        try:
            with forked_generators():
                return self.client(message, Context(1, node, self.nodes[node], RecordDict(), {}))
        finally:
            torch.set_num_threads(threads)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: Any) -> None:
        self.run = run


class ParallelGrid(InProcessGrid):
    """The calling thread and helper processes share the messages. Which process plays a site changes no result.

    Messages whose replies are wanted go first. Of the others, no more are begun than there are processes, so that
    large replies do not pile up. A helper gets none until it has imported torch, so a short run does not wait for that.
    """

    def __init__(self, helpers: int) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._wanted: list[str] = []
        self._under_way: dict[str, Message] = {}
        self._replies: dict[str, Message | None] = {}
        self._idle: list[Helper] = []
        self._closed = False
        self.helpers = [Helper() for _ in range(helpers)]
        for helper in self.helpers:
            helper.ready.add_done_callback(partial(self._collect, helper, None))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        with self._changed:
            return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._wanted = list(message_ids)
        while identifier := self._next_own():
            self._finish(identifier, copy.deepcopy(self.deliver(self._under_way[identifier])))
        with self._changed:
            replies = [self._replies.pop(each, None) for each in self._wanted]
            self._feed_helpers()
        return [reply for reply in replies if reply]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._idle.clear()
        for helper in self.helpers:
            helper.stop()

    def _next_own(self) -> str | None:
        """Begin a message for the calling thread and return its id, or return ``None`` once the replies are in."""
        with self._changed:
            while any(each in self.unread or each in self._under_way for each in self._wanted):
                if identifier := self._begin():
                    self._feed_helpers()
                    return identifier
                self._changed.wait()
            return None

    def _begin(self) -> str | None:
        """Mark the next message as under way, and return its id. Return ``None`` if none may begin now."""
        candidates = [each for each in self._wanted if each in self.unread]
        ahead = {*self._under_way, *self._replies}.difference(self._wanted)
        if not candidates and len(ahead) <= len(self.helpers):
            candidates = list(self.unread)
        if not candidates:
            return None
        self._under_way[candidates[0]] = self.unread.pop(candidates[0])
        return candidates[0]

    def _finish(self, identifier: str, reply: Message | None) -> None:
        with self._changed:
            del self._under_way[identifier]
            self._replies[identifier] = reply

    def _feed_helpers(self) -> None:
        while self._idle and (identifier := self._begin()):
            helper, message = self._idle.pop(), self._under_way[identifier]
            future = helper.submit(message, self.nodes[message.metadata.dst_node_id])
            future.add_done_callback(partial(self._collect, helper, identifier))

    def _collect(self, helper: Helper, identifier: str | None, future: Future[Any]) -> None:
        """Take a helper's reply, and give it more work. If it has died, put its message back for the others."""
        with self._changed:
            if self._closed:
                return
            if future.exception():
                warn("A process that helped to play the sites has died, perhaps for lack of memory. The rest go on.")
                if identifier:
                    self.unread[identifier] = self._under_way.pop(identifier)
            else:
                self._idle.append(helper)
                if identifier:
                    self._finish(identifier, future.result())
            self._feed_helpers()
            self._changed.notify_all()


def forked_generators() -> AbstractContextManager[Any]:
    """Put torch's random state back after the block, without waking a GPU to ask for its own."""
    return torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])

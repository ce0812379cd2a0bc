"""A Flower Grid whose nodes are calls to the real ClientApp."""

import copy
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from can_flower.hosting import flower
from client_app.app import app
from client_app.site import process_cache
from server_app.runtimes.crew import Crew, helper_count
from server_app.training.runner import Runner


def own_generators() -> AbstractContextManager[Any]:
    """Put torch's random state back afterwards, without waking a GPU to ask for its own."""
    return torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


class InProcessGrid(Grid):
    """``nodes`` maps each node's id to its node config. By default there is one simulated node."""

    run: Any = None

    def __init__(self, nodes: dict[int, dict[str, Any]] | None = None, client: ClientApp = app) -> None:
        flower.allow_messages()
        simulated: dict[str, Any] = {"partition-id": 0, "num-partitions": 1}
        self.nodes, self.client = {2: simulated} if nodes is None else nodes, client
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

    def deliver(self, message: Message) -> Message | None:
        """A site's thread count and random state must not leak into the server's."""
        node, threads = message.metadata.dst_node_id, torch.get_num_threads()
        try:
            with own_generators():
                return self.client(message, Context(1, node, self.nodes[node], RecordDict(), {}))
        finally:
            torch.set_num_threads(threads)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """A site works only when its reply is wanted, so that no replies pile up."""
        replies = [self.deliver(self.unread.pop(each)) for each in message_ids if each in self.unread]
        return [copy.deepcopy(reply) for reply in replies if reply]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: Any) -> None:
        self.run = run


class CrewGrid(InProcessGrid):
    """Helper processes take some of the messages."""

    def __init__(self, helpers: int) -> None:
        super().__init__()
        self.crew = Crew(helpers, self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = list(super().push_messages(messages))
        for identifier in identifiers:
            self.crew.add(identifier, self.unread.pop(identifier))
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        wanted = list(message_ids)
        while taken := self.crew.next_own(wanted):
            self.crew.hand_in(taken[0], copy.deepcopy(self.deliver(taken[1])))
        return [reply for reply in self.crew.replies(wanted) if reply]


@contextmanager
def open_grid(runner: Runner) -> Iterator[Grid]:
    """The caller keeps its current GPU, and gets back the memory."""
    current = torch.cuda.current_device() if runner.compute.device.type == "cuda" else None
    helpers = helper_count(runner.settings, runner.compute)
    grid = CrewGrid(helpers) if helpers else InProcessGrid()
    try:
        yield grid
    finally:
        if isinstance(grid, CrewGrid):
            grid.crew.dismiss()
        process_cache.clear()
        runner.compute.empty_cache()
        if current is not None:
            torch.cuda.set_device(current)

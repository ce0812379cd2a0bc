"""Flower's SuperNode, with the installed ClientApp in place of a new process for each message."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.common.constant import ISOLATION_MODE_PROCESS, Status, SubStatus
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.logger import update_console_handler
from flwr.supercore.object_store import ObjectStore, ObjectStoreFactory
from flwr.supernode import start_client_internal as loop
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.nodestate import NodeState, NodeStateFactory

from can_flower.hosting.flower import Patch, set_identifier
from can_flower.hosting.keys import PrivateKey

SECONDS_OF_RETRIES = 60
"""By then the SuperLink counts the node as offline."""
SECONDS_FOR_A_RESPONSE = 20
"""After these a response counts as lost, and the request is made again. The server holds a pull for half as long."""
MOST_SECONDS_FOR_A_PART = 1280

PULL = Patch(loop, "_pull_and_store_message")
PUSH = Patch(loop, "_push_messages")
REQUEST = Patch(FleetHttpClient, "_unary_unary")

Answer = Callable[[Message, Context], Message]


def run_supernode(address: str, authority: bytes, key: PrivateKey, config: dict[str, Any], answer: Answer) -> None:
    """Run a SuperNode until its connection is lost for good, which may also exit the process.

    The SuperNode's runtime port is not opened and its SuperExec is not started, so nothing could run the
    server's bundle. Where Flower's loop would wait for another process to answer, ``answer`` is called.
    """

    def pull_until_one_comes(**arguments: Any) -> int:
        """Pull again at once. The server holds each pull open, so Flower's pause of three seconds only delays."""
        while (run := PULL.original(**arguments)) is None:
            time.sleep(0.05)
        return run

    def answer_and_push(state: NodeState, object_store: ObjectStore, **arguments: Any) -> None:
        for stored in state.get_messages_legacy(is_reply=False):
            identifier = stored.metadata.message_id
            state.record_message_processing_start(identifier)
            context = Context(stored.metadata.run_id, state.get_node_id(), config, RecordDict(), {})
            loop._insert_message(answer(_pop_message(object_store, identifier), context), state, object_store)
            state.record_message_processing_end(identifier)
        for task in state.get_tasks(statuses=[Status.PENDING]):
            state.finish_task(task.task_id, SubStatus.STOPPED, "")
        PUSH.original(state, object_store, **arguments)

    update_console_handler(logging.WARNING, colored=False)
    threading.excepthook = _report_unless_refused
    PULL.apply(pull_until_one_comes)
    PUSH.apply(answer_and_push)
    REQUEST.apply(_with_timeouts(REQUEST.original))
    loop.start_client_internal(
        state_factory=NodeStateFactory(objectstore_factory=ObjectStoreFactory()),
        server_address=address,
        node_config=config,
        root_certificates=authority,
        insecure=False,
        authentication_keys=(key, key.public_key()),
        max_wait_time=SECONDS_OF_RETRIES,
        isolation=ISOLATION_MODE_PROCESS,
    )


def _with_timeouts(request: Callable[..., Any]) -> Callable[..., Any]:
    """Return Flower's function for a request, with a timeout for uploads that doubles until the link can meet it.

    A proxy or a tunnel may take a whole part at once and pass it on slowly. That looks like a lost response.
    """
    seconds_for_a_part = SECONDS_FOR_A_RESPONSE

    def timed(client: FleetHttpClient, **arguments: Any) -> Any:
        nonlocal seconds_for_a_part
        if not arguments["path"].endswith("/push-object"):
            return request(client, **arguments | {"timeout": SECONDS_FOR_A_RESPONSE})
        while True:
            seconds = seconds_for_a_part
            try:
                timeout = httpx.Timeout(seconds, connect=SECONDS_FOR_A_RESPONSE)
                return request(client, **arguments | {"timeout": timeout})
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                if seconds >= MOST_SECONDS_FOR_A_PART:
                    raise
                seconds_for_a_part = max(seconds_for_a_part, 2 * seconds)  # Two parts are under way at a time.

    return timed


def _report_unless_refused(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's traceback, except for a refused heartbeat, which is usual after the SuperLink's restart."""
    if not isinstance(failure.exc_value, httpx.HTTPStatusError):
        threading.__excepthook__(failure)


def _pop_message(store: ObjectStore, identifier: str) -> Message:
    """Put a message together from its parts in the store, and delete them there."""
    parts = (tree.object_id for tree in iterate_object_tree(store.get_object_tree(identifier)))
    contents = {part: store.get(part) or b"" for part in parts}
    store.delete(identifier)
    message = inflate_object_from_contents(identifier, contents)
    assert isinstance(message, Message)
    set_identifier(message, identifier)
    return message

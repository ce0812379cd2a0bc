"""Flower's SuperLink as an ASGI app that listens nowhere by itself, and its state."""

import logging
import math
import os
import sys
from pathlib import Path
from typing import Any

from flwr.cli.build import build_fab_from_files
from flwr.common.constant import (
    FLWR_INTERNAL_GRPC_CONTROL_API,
    FLWR_INTERNAL_GRPC_FLEET_API,
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    Status,
)
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store import NoObjectInStoreError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.superexec.run_superexec import run_superexec
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet import node_auth
from flwr.superlink.routers.fleet.router import router as fleet_router
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from can_flower.hosting.flower import Patch
from can_flower.hosting.keys import PublicKey

ACTIVATE, PULL, PUSH = "/v1/fleet/activate-node", "/v1/fleet/pull-messages", "/v1/fleet/push-messages"
PUSH_PART = "/v1/fleet/push-object"
SITE_ROUTES = frozenset(getattr(route, "path", "") for route in fleet_router.routes)
SERVER_PUSHES = ("/v1/runtime/push-messages", "/v1/runtime/push-object")
GET_REPLIES = Patch(InMemoryLinkState, "get_message_res")
STORE_PART = Patch(InMemoryLinkState, "store_object")
SECONDS_FOR_A_PART = Patch(in_memory_corestate, "OBJECT_PUSH_SESSION_TTL_SECONDS")
AGE_OF_A_SIGNATURE = Patch(node_auth, "TIMESTAMP_TOLERANCE")
YEAR = 365 * 24 * 3600

TASK_TYPE = "can-flower"
"""No SuperExec takes a task of this type."""
PROJECT = b"""\
[project]
name = "can-flower-installed"
version = "1.0.0"
[tool.flwr.app]
publisher = "can-flower"
[tool.flwr.app.components]
serverapp = "server_app.app:app"
clientapp = "client_app.app:app"
"""
"""A run must have a bundle. This one has no code, and names what is installed."""


class SuperLink:
    """A SuperLink's app and state. Whoever can call ``app`` can do anything, so it must stand behind a gate."""

    def __init__(self, authority: Path, certificate: Path, key: Path) -> None:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        for switch in (FLWR_INTERNAL_GRPC_CONTROL_API, FLWR_INTERNAL_GRPC_FLEET_API):  # Each opens another port.
            os.environ.pop(switch, None)
        files = [f"--ssl-ca-certfile={authority}", f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"]
        self.app = _create_app(["--enable-supernode-auth", "--isolation=process", *files])
        self.state: InMemoryLinkState = self.app.state.linkstate_factory.state()
        self._bundle = self.state.store_fab(Fab("", build_fab_from_files({"pyproject.toml": PROJECT})[0], {}))
        self._offered_again: dict[int, str] = {}
        self._hide_half_uploaded_replies()
        self._allow_slow_and_repeated_uploads()

    def register(self, name: str, key: PublicKey) -> int:
        """Register a site's key as a new node, and return the node's id."""
        public, interval = public_key_to_bytes(key), HEARTBEAT_DEFAULT_INTERVAL
        return self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public, interval, name=name)

    def unregister(self, node: int) -> None:
        """Delete a node, so that messages to it fail at once. Flower's own way would bar its key for ever."""
        with self.state.lock:
            del self.state.node_public_key_to_node_id[self.state.nodes.pop(node).public_key]
        self._offered_again.pop(node, None)

    def is_online(self, node: int) -> bool:
        return any(each.status == NodeStatus.ONLINE for each in self.state.get_node_info(node_ids=[node]))

    def set_online(self, node: int, online: bool) -> None:
        if online:
            self.state.acknowledge_node_heartbeat(node, HEARTBEAT_DEFAULT_INTERVAL)
        else:
            self.state.deactivate_node(node)

    def has_message_for(self, node: int) -> bool:
        """Whether the node's next message is whole. Flower's client waits a second for a part that is not."""
        with self.state.lock:
            stored = [(key, each.metadata) for key, each in self.state.message_ins_store.items()]
        waiting = [key for key, each in stored if each.dst_node_id == node and not each.delivered_at]
        return bool(waiting) and self._is_whole(waiting[0])

    def recover_lost_messages(self, node: int) -> None:
        """Deal with the unanswered messages of a node that asks for a new one, and so is at work on none.

        Flower gives out a message only once. One that never arrived is offered once more. Any other is deleted, and
        its sender, who then gets an error, can send it again.
        """
        state = self.state
        with state.lock:
            for key, message in list(state.message_ins_store.items()):
                if message.metadata.dst_node_id != node or not message.metadata.delivered_at:
                    continue
                reply = state.message_ins_id_to_message_res_id.get(key)
                if reply and self._is_whole(reply):
                    continue
                if not reply and key in state.object_store and self._offered_again.get(node) != key:
                    self._offered_again[node] = key
                    message.metadata.delivered_at = ""
                else:
                    state.delete_messages({key})
                    state.object_store.delete(reply or key)

    def start_run(self) -> tuple[int, str]:
        """Start a run whose ServerApp the caller plays. Return the run's id, and the token for its Grid."""
        identity = ("can-flower/can-flower-installed", "1.0.0", self._bundle)
        run = self.state.create_run(*identity, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TASK_TYPE)
        return run, self.state.claim_task(self._task(run)) or ""

    def keep_run_alive(self, run: int) -> None:
        self.state.acknowledge_task_heartbeat(self._task(run))

    def stop_run(self, run: int) -> None:
        self.state.stop_run(run)

    def runs(self) -> list[int]:
        return [run.run_id for run in self.state.get_run_info(statuses=[Status.STARTING, Status.RUNNING])]

    def _task(self, run: int) -> int:
        return self.state.get_run_info(run_ids=[run])[0].primary_task_id or 0

    def _is_whole(self, message: str) -> bool:
        store = self.state.object_store
        try:
            return all(store.get(part.object_id) != b"" for part in iterate_object_tree(store.get_object_tree(message)))
        except NoObjectInStoreError:
            return True  # Nothing more will come, and Flower deals with that.

    def _hide_half_uploaded_replies(self) -> None:
        """Show a reply only once all its parts are in.

        Flower's Grid would wait for the rest: a second at least, and up to three minutes past any deadline.
        """
        state = self.state

        def is_uploading(asked: str) -> bool:
            reply = state.message_res_store.get(state.message_ins_id_to_message_res_id.get(asked, ""))
            if reply is None or self._is_whole(reply.metadata.message_id):
                return False
            return self.is_online(reply.metadata.src_node_id)

        def get_whole_replies(message_ids: set[str], run_id: int) -> object:
            with state.lock:
                return GET_REPLIES.original(state, {asked for asked in message_ids if not is_uploading(asked)}, run_id)

        GET_REPLIES.apply(get_whole_replies, instance=state)

    def _allow_slow_and_repeated_uploads(self) -> None:
        """Leave the time for a reply to the run's deadline, and accept a part again whose receipt was lost.

        Flower gives each part 180 s. It also takes a signature's age after the whole body, and the gate does before.
        """
        state = self.state

        def store_part(run_id: int, session_id: str, object_id: str, object_content: bytes) -> bool:
            stored = STORE_PART.original(state, run_id, session_id, object_id, object_content)
            return stored or state.object_store.get(object_id) == object_content

        STORE_PART.apply(store_part, instance=state)
        SECONDS_FOR_A_PART.apply(YEAR)
        AGE_OF_A_SIGNATURE.apply(math.inf)


def _create_app(arguments: list[str]) -> Any:
    """Build the app of ``flower-superlink`` with these arguments, which Flower reads only from ``sys.argv``."""
    before = sys.argv
    sys.argv = ["flower-superlink", *arguments]
    try:
        return create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
    finally:
        sys.argv = before


def speaks_for(route: str, body: bytes, node: int) -> bool:
    """Whether a pull or a push is this node's alone. Flower does not check whose reply a node pushes."""
    try:
        if route == PULL:
            return PullMessagesRequest.FromString(body).node.node_id == node
        return [each.metadata.src_node_id for each in PushMessagesRequest.FromString(body).messages_list] == [node]
    except DecodeError:
        return False


def run_server_apps(address: str, authority: Path) -> None:
    """Run Flower's SuperExec, which starts the ServerApp of each ``flwr run``."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    run_superexec(address, False, str(authority), runtime_dependency_install=False)

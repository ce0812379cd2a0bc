"""Flower's Grid onto a SuperLink: outside Flower's own ServerApp process, and safe from a site's broken reply."""

import logging
from collections.abc import Iterable

import httpx
from flwr.app import Error, Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.serde import run_from_proto
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PullTaskInputRequest
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from can_flower.messages import BAD_INPUT

__all__ = ["CheckedGrid", "HttpGrid", "connect", "error_reply"]


def error_reply(metadata: Metadata, code: int, reason: str) -> Message:
    """Return an error reply with another reply's metadata."""
    return make_message(metadata, error=Error(code, reason))


def connect(address: str, authority: bytes, token: str) -> HttpGrid:
    """Return a Grid that raises ``httpx.HTTPError`` when the SuperLink is gone. Flower's would try for ever."""
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    grid = HttpGrid(address, False, authority, token=token)
    interceptors = [RuntimeTokenHttpInterceptor(token)]
    grid._client = RuntimeHttpClient.from_server_address(address, False, authority, interceptors)
    task = grid._client.PullTaskInput(PullTaskInputRequest())
    TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
    TaskIdentity.node_id = task.context.node_id
    grid.set_run(run_from_proto(task.run))
    return grid


class CheckedGrid(HttpGrid):
    """A Grid on another's connection, for which an unreadable reply is its site's failure and not the run's."""

    def __init__(self, grid: HttpGrid) -> None:
        vars(self).update(vars(grid), _client=grid._runtime_client)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        pulled = self._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
        pairs = zip(pulled.messages_list, pulled.message_object_trees, strict=True)
        return [self._reply(metadata_from_proto(each.metadata), tree) for each, tree in pairs]

    def _reply(self, checked: Metadata, tree: ObjectTree) -> Message:
        """Download a reply, and give it the metadata that the SuperLink checked, whatever its own bytes claim."""
        client, node, run = self._runtime_client, self.node, checked.run_id

        def confirm(whole: str) -> None:
            client.ConfirmMessageReceived(ConfirmMessageReceivedRequest(node=node, run_id=run, message_object_id=whole))

        try:
            pull = make_pull_object_fn_protobuf(client.PullObject, node, run)
            reply = pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message)
        except httpx.HTTPError:
            raise
        except ObjectPullError:
            return error_reply(checked, ErrorCode.MESSAGE_UNAVAILABLE, "The reply did not arrive whole.")
        except Exception:  # Flower's decoders raise whatever the site's bytes lead them to.
            return error_reply(checked, BAD_INPUT, "The reply is not a message that Flower can read.")
        return make_message(checked, error=reply.error) if reply.has_error() else make_message(checked, reply.content)

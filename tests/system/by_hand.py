"""A site whose requests a test writes itself."""

import hashlib

import httpx
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    ActivateNodeResponse,
    PullMessagesRequest,
    PullMessagesResponse,
    PushMessagesRequest,
    PushMessagesResponse,
)
from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest, PushObjectResponse
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from can_flower.hosting import keys
from can_flower.hosting.flower import set_identifier, signatures
from can_flower.hosting.kit import Kit


def site_of(path):
    return Kit.open(path, server=False), keys.read_private(path / "site.key")


def post(kit, key, route, message):
    headers = signatures.sign(key) | {"content-type": "application/protobuf"}
    url, body = f"https://{kit.address}/v1/fleet/{route}", message.SerializeToString()
    return httpx.post(url, content=body, headers=headers, verify=kit.trust(), trust_env=False, timeout=60)


def activate(kit, key):
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=30)
    return ActivateNodeResponse.FromString(post(kit, key, "activate-node", request).raise_for_status().content).node_id


def next_message(kit, key, node):
    """Without its content."""
    while True:
        answer = post(kit, key, "pull-messages", PullMessagesRequest(node={"node_id": node})).raise_for_status()
        if messages := PullMessagesResponse.FromString(answer.content).messages_list:
            return message_from_proto(messages[0])


def parts_of(whole):
    """The tree of one of Flower's objects, and the bytes of each part."""
    return get_object_tree(whole), {name: part.deflate() for name, part in get_all_nested_objects(whole).items()}


def one_part(content):
    name = hashlib.sha256(content).hexdigest()
    return ObjectTree(object_id=name), {name: content}


def send(kit, key, reply, tree, parts, times=1):
    """Announce ``reply``, and upload these parts as its bytes, each so many times."""
    set_identifier(reply, tree.object_id)
    node, announced = {"node_id": reply.metadata.src_node_id}, message_to_proto(remove_content_from_message(reply))
    request = PushMessagesRequest(node=node, messages_list=[announced], message_object_trees=[tree])
    session = PushMessagesResponse.FromString(post(kit, key, "push-messages", request).raise_for_status().content)
    for name in [name for name in session.objects_to_push if name in parts] * times:
        upload = {"run_id": reply.metadata.run_id, "session_id": session.session_id, "object_content": parts[name]}
        receipt = post(kit, key, "push-object", PushObjectRequest(node=node, object_id=name, **upload))
        assert PushObjectResponse.FromString(receipt.raise_for_status().content).stored

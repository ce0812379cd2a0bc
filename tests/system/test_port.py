"""One `serve` on loopback: the limits of its port, and what it does about lost responses and slow uploads."""

import select
import socket
import time
from contextlib import ExitStack
from datetime import datetime, timedelta

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest

from benchmarks.faults import peak_megabytes, post_zeros
from benchmarks.federation import Federation, wait_for
from can_flower.hosting import greeting
from can_flower.hosting.flower import allow_messages, signatures, superlink
from can_flower.messages import Bundle, Payload, decode, encode
from server_app.cli.main import execute
from server_app.hosting import certificates, kits, port
from server_app.runtimes import deployed
from tests.system.by_hand import activate, next_message, parts_of, post, send, site_of

pytestmark = pytest.mark.xdist_group("port")


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north", "south"])
        assert execute(["status", str(federation.kit("server"))]) == 0
        yield federation


@pytest.fixture
def north(federation):
    return site_of(federation.kit("north"))


@pytest.fixture
def grid(federation, tmp_path):
    with deployed.open_grid(kits.server_kit(federation.kit("server")), tmp_path) as grid:
        yield grid
    allow_messages()


@pytest.fixture
def connect(north):
    """Opens a connection that lasts until the test ends: bare, with TLS, or with a signed request made on it."""
    kit, key = north

    def connect(*, tls=False, signed=False, source="127.0.0.1"):
        connection = socket.create_connection((kit.address.host, kit.address.port), 60, (source, 0))
        if tls or signed:
            connection = kit.trust().wrap_socket(connection, server_hostname=kit.address.host)
        if signed:
            assert greet(connection, key) == 200
        return stack.enter_context(connection)

    with ExitStack() as stack:
        yield connect


def greet(connection, key):
    request = [f"POST {greeting.ROUTE} HTTP/1.1", "host: a", *map(": ".join, signatures.sign(key).items()), "", ""]
    connection.sendall("\r\n".join(request).encode())
    response = connection.recv(4096)
    while not response.endswith(b"}"):
        more = connection.recv(4096)
        assert more
        response += more
    return int(response.split()[1])


def closed(connections):
    """Whether the server has hung up on each."""
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLRDHUP)
    ended = dict(poll.poll(0))
    return [connection.fileno() in ended for connection in connections]


def test_a_signed_body_of_500_mb_is_refused_before_it_is_in_memory(federation):
    for announced in (True, False):
        assert post_zeros(federation.kit("north"), superlink.PUSH_PART, 500, announced=announced) == 413
    assert peak_megabytes(federation) < 300


def test_every_route_has_a_limit(connect, north):
    for route in sorted({greeting.ROUTE, *superlink.SITE_ROUTES}):
        size = {superlink.PUSH: 2 * 10**6, superlink.PUSH_PART: 10**7}.get(route, 10**5)
        headers = signatures.sign(north[1]) | {"host": "a", "content-length": str(size)}
        connection = connect(tls=True)
        connection.sendall("\r\n".join([f"POST {route} HTTP/1.1", *map(": ".join, headers.items()), "", ""]).encode())
        assert connection.recv(4096).split()[1] == b"413", route


def test_a_stranger_cannot_send_a_header_without_end(connect):
    connection = connect(tls=True)
    connection.sendall(b"POST / HTTP/1.1\r\nlong: " + b"a" * 10**6)

    assert connection.recv(4096).split()[1] == b"400"


def test_idle_strangers_make_room_and_lock_no_site_out(connect, north):
    at_work, on_its_way = connect(signed=True), connect(tls=True, source="127.0.0.2")

    strangers = [connect() for _ in range(port.MOST_STRANGERS + 50)]

    assert greet(connect(tls=True), north[1]) == greet(on_its_way, north[1]) == greet(at_work, north[1]) == 200
    assert closed(strangers)[:50] == [True] * 50


@pytest.mark.slow
def test_a_stranger_that_waits_is_closed_and_a_site_is_not(connect, north):
    at_work, strangers = connect(signed=True), [connect(), connect(tls=True), connect(tls=True)]
    strangers[-1].sendall(b"POST / HTTP/1.1\r\n")

    wait_for(lambda: all(closed(strangers)), "the strangers' connections to close", 55)
    assert greet(at_work, north[1]) == 200


def test_one_site_holds_only_its_latest_connections(connect):
    connections = [connect(signed=True) for _ in range(port.MOST_OF_A_SITE + 2)]

    wait_for(lambda: closed(connections) == [True] * 2 + [False] * port.MOST_OF_A_SITE, "two to close", 60)


def test_one_ipv6_network_counts_as_one_stranger():
    hosts = ["2001:db8::1", "2001:db8::2:1", "2001:db8:0:1::1", "::ffff:192.0.2.1", "192.0.2.1", "::ffff:192.0.2.2"]
    networks = [port.network_of(host) for host in hosts]

    assert [networks.index(network) for network in networks] == [0, 0, 2, 3, 3, 5]


def asked(grid, node):
    (key,) = grid.push_messages([Message(RecordDict({"note": ConfigRecord({"a": 1})}), node, "train")])
    return key


def answer(message, size=1):
    return Message(encode(Payload(bundles={"part": Bundle(bytes(range(251)) * size)}), {}), reply_to=message)


def test_a_large_reply_passes_in_parts_that_may_come_twice(grid, north):
    key = asked(grid, node := activate(*north))
    reply = answer(next_message(*north, node), size=50_000)

    send(*north, reply, *parts_of(reply), times=2)

    (arrived,) = grid.pull_messages([key])
    assert len(decode(arrived.content)[0].bundles["part"].data) == 12_550_000


def test_a_message_whose_response_was_lost_is_given_again(grid, north):
    key = asked(grid, node := activate(*north))
    next_message(*north, node)

    again = post(*north, "pull-messages", PullMessagesRequest(node={"node_id": node}))

    assert key.encode() in again.content


@pytest.mark.parametrize("uploaded", [0, 1])
def test_the_run_hears_of_a_site_that_has_given_up_on_its_reply(grid, north, uploaded):
    key = asked(grid, node := activate(*north))
    message = next_message(*north, node)
    receipt = {"node": {"node_id": node}, "run_id": message.metadata.run_id, "message_object_id": key}
    post(*north, "confirm-message-received", ConfirmMessageReceivedRequest(**receipt)).raise_for_status()
    if uploaded:
        tree, parts = parts_of(reply := answer(message))
        send(*north, reply, tree, dict(list(parts.items())[:uploaded]))
    assert not list(grid.pull_messages([key]))

    asked(grid, node)
    next_message(*north, node)

    assert [reply.error.code for reply in grid.pull_messages([key])] == [ErrorCode.MESSAGE_UNAVAILABLE]


def test_a_reply_that_is_not_fetched_yet_outlasts_the_sites_next_pull(grid, north):
    key = asked(grid, node := activate(*north))
    reply = answer(next_message(*north, node))
    send(*north, reply, *parts_of(reply))

    asked(grid, node)
    next_message(*north, node)

    assert [reply.has_content() for reply in grid.pull_messages([key])] == [True]


@pytest.mark.slow
def test_a_signature_may_grow_old_while_its_body_is_under_way(north, monkeypatch):
    """It is 290 s old at first, and Flower would allow 305."""

    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(seconds=290)

    def slowly():
        time.sleep(16)
        yield PullMessagesRequest(node={"node_id": node}).SerializeToString()

    (kit, key), node = north, activate(*north)
    monkeypatch.setattr(signatures, "datetime", Clock)
    headers = signatures.sign(key) | {"content-type": "application/protobuf"}
    with httpx.Client(verify=kit.trust(), trust_env=False, timeout=60) as client:
        assert client.post(f"https://{kit.address}{superlink.PULL}", content=slowly(), headers=headers).is_success


def test_a_certificate_near_its_end_is_named_in_the_log_and_in_status_until_it_is_renewed(
    federation, monkeypatch, capsys
):
    def status():
        capsys.readouterr()
        assert execute(["status", str(kit.path)]) == 0
        return capsys.readouterr().err

    kit = kits.server_kit(federation.kit("server"))
    remedy = f"Run: can-flower federation renew {kit.path}"
    with monkeypatch.context() as patched:
        patched.setattr(certificates, "SERVER_DAYS", 10)
        kits.renew_certificate(kit)

    wait_for(lambda: remedy in federation.log("server", "serve"), "the warning", 60)
    assert remedy in status()
    assert execute(remedy.split()[2:]) == 0
    wait_for(lambda: federation.log("server", "serve").count("Serving a new certificate") == 2, "the renewal", 60)
    assert status() == ""

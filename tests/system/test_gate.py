"""One `serve`, and what it answers to strangers, to sites and to `join`'s checks."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest

from benchmarks.federation import Federation, free_port, wait_for
from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting.flower import allow_messages, signatures
from can_flower.hosting.greeting import Greeting, release
from can_flower.hosting.kit import Address, Kit
from can_flower.messages import BAD_INPUT
from client_app.hosting.checks import check_server
from server_app.cli.main import execute
from server_app.hosting import certificates, control, kits, serving
from server_app.runtimes import deployed
from tests.system.by_hand import activate, next_message, one_part, parts_of, post, send, site_of
from tests.system.knock import knock, routes

pytestmark = pytest.mark.xdist_group("gate")


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north", "south", "west"])
        federation.status()
        yield federation


@pytest.fixture
def server(federation):
    return kits.server_kit(federation.kit("server"))


def complaint(kit, key, **said):
    try:
        check_server(kit, key, Greeting(**{"instance": "a", "age": 0, "release": release()} | said))
    except InputError as error:
        return str(error)
    return ""


def test_a_stranger_is_refused_on_every_route_and_a_site_on_all_but_its_own(federation, server):
    asked, authority = routes(), server.path / "ca.crt"
    others = [route for route in asked if not route[1].startswith(("/v1/fleet/", "/can-flower/greeting"))]
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task", "/docs"} < {path for _, path in others}

    for key in (None, keys.new_key()):
        assert set(knock(federation.address, authority, key, asked).values()) == {401}
    assert set(knock(federation.address, authority, site_of(federation.kit("north"))[1], others).values()) == {403}
    assert knock(control.read_address(server), authority, asked=[("GET", "/docs")]) == {"GET /docs": 200}


def test_a_sites_public_key_alone_opens_nothing(federation, monkeypatch):
    kit, key = site_of(federation.kit("north"))
    claimed = signatures.identity(key.public_key())
    monkeypatch.setattr(signatures, "identity", lambda _: claimed)

    assert "does not accept north's key" in complaint(kit, keys.new_key())


def test_a_site_can_neither_pull_nor_reply_for_another(federation):
    north, south = site_of(federation.kit("north")), site_of(federation.kit("south"))
    own, other = activate(*north), activate(*south)
    reply = PushMessagesRequest(node={"node_id": own}, messages_list=[{"metadata": {"src_node_id": other}}])

    for route, request in [("pull-messages", PullMessagesRequest(node={"node_id": other})), ("push-messages", reply)]:
        answer = post(*north, route, request)
        assert (answer.status_code, answer.text) == (401, "This is not the site's own request.")


@pytest.fixture
def grid(server, tmp_path):
    with deployed.open_grid(server, tmp_path) as grid:
        yield grid
    allow_messages()


def note(text):
    return RecordDict({"note": ConfigRecord({"text": text})})


def with_a_record_as_content(reply):
    vars(reply)["_content"] = reply.content["note"]
    return parts_of(reply)


BROKEN = {
    "no protobuf": lambda reply: one_part(b"Message  3\x00\xff\xff\xff"),
    "no message": lambda reply: parts_of(reply.content),
    "no content": lambda reply: one_part(reply.deflate()),
    "other content": with_a_record_as_content,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_reply_that_flower_cannot_read_fails_alone(federation, grid, fault):
    sites = {name: site_of(federation.kit(name)) for name in ("north", "south")}
    nodes = {name: activate(*site) for name, site in sites.items()}
    asked = grid.push_messages([Message(RecordDict(), node, "train") for node in nodes.values()])
    for name, site in sites.items():
        reply = Message(note(name), reply_to=next_message(*site, nodes[name]))
        send(*site, reply, *(BROKEN[fault] if name == "north" else parts_of)(reply))

    replies = {reply.metadata.reply_to_message_id: reply for reply in grid.pull_messages(asked)}

    north, south = (replies[each] for each in asked)
    assert (north.metadata.src_node_id, north.error.code) == (nodes["north"], BAD_INPUT)
    assert south.content["note"]["text"] == "south"


def test_a_replys_own_bytes_cannot_claim_another_sites_question(federation, grid):
    north, south = site_of(federation.kit("north")), site_of(federation.kit("south"))
    own, other = activate(*north), activate(*south)
    asked = grid.push_messages([Message(RecordDict(), node, "train") for node in (own, other)])
    forged = Message(note("forged"), reply_to=next_message(*south, other))
    send(*north, Message(note("honest"), reply_to=next_message(*north, own)), *parts_of(forged))

    (reply,) = grid.pull_messages(asked)

    assert (reply.metadata.src_node_id, reply.metadata.reply_to_message_id) == (own, asked[0])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_of_the_servers_host_is_refused(server):
    script = f"""
import http.client, os, ssl, encodings.idna
trust = ssl.create_default_context(cafile={str(server.path / "ca.crt")!r})
os.setuid(54321)
connection = http.client.HTTPSConnection({control.read_address(server)!r}, context=trust)
connection.request("GET", {control.STATUS_ROUTE!r})
print(connection.getresponse().status)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "403\n"


@pytest.mark.parametrize(("seconds", "cause"), [(3600, "s ahead of the server's"), (-3600, "s behind the server's")])
def test_a_wrong_clock_is_named_at_both_ends(federation, server, monkeypatch, seconds, cause):
    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(seconds=seconds)

    with monkeypatch.context() as patched:
        patched.setattr(signatures, "datetime", Clock)
        assert cause in complaint(*site_of(federation.kit("west")))
    assert "its clock is" in control.ask_status(server)["sites"]["west"]["problem"]
    assert complaint(*site_of(federation.kit("west"))) == ""
    assert control.ask_status(server)["sites"]["west"]["problem"] is None


def test_join_names_a_wrong_address_certificate_key_or_release(federation, tmp_path):
    kit, key = site_of(federation.kit("north"))
    assert execute(["federation", "init", str(tmp_path), "--server", federation.address, "--sites", "north"]) == 0

    assert "nothing listens there" in complaint(replace(kit, address=Address("127.0.0.1", int(free_port()))), key)
    assert "another name than localhost" in complaint(replace(kit, address=Address("localhost", kit.address.port)), key)
    assert "another federation's kit" in complaint(*site_of(tmp_path / "north"))
    assert "knows this key as south's" in complaint(kit, site_of(federation.kit("south"))[1])
    assert f"has release {release()} of can-flower, and this site 0.0.1" in complaint(kit, key, release="0.0.1")


def test_of_two_hosts_with_one_kit_the_later_stays(federation):
    site = site_of(federation.kit("south"))
    assert complaint(*site, instance="later") == ""
    activate(*site)

    assert "Another host has joined as south" in complaint(*site, instance="earlier", age=1000)
    assert complaint(*site, instance="later", age=1) == ""


def test_sites_are_added_and_removed_while_it_serves(federation, server, tmp_path, capsys):
    def online():
        capsys.readouterr()
        assert execute(["status", str(server.path), "--json"]) == 0
        return {name: site["online"] for name, site in json.loads(capsys.readouterr().out)["sites"].items()}

    assert execute(["federation", "key", str(tmp_path / "own")]) == 0
    assert execute(["federation", "add", str(server.path), "--sites", f"east={tmp_path}/own.pub"]) == 0
    east = Kit.open(server.path.with_name("east"), server=False), keys.read_private(tmp_path / "own")
    assert online()["east"] is False and complaint(*east) == ""
    activate(*east)
    assert online()["east"] is True

    assert execute(["federation", "remove", str(server.path), "--sites", "east"]) == 0
    assert list(online()) == ["north", "south", "west"]
    assert "it was removed" in complaint(*east)


def test_a_renewed_certificate_is_served_without_a_restart(federation, server, monkeypatch):
    site = site_of(federation.kit("north"))

    with monkeypatch.context() as patched:
        patched.setattr(certificates, "SERVER_DAYS", -1)
        kits.renew_certificate(server)
    wait_for(lambda: "is not valid by this host's clock" in complaint(*site), "the expired certificate", 60)
    with pytest.raises(InputError, match="expired on"):
        serving.serve(server, None)
    kits.renew_certificate(server)
    wait_for(lambda: not complaint(*site), "the new certificate", 60)


def test_a_killed_superlink_comes_back_and_a_killed_serve_leaves_nothing(federation, server):
    command = federation.processes["server", "serve"]
    parts = [each for each in federation.running("server", "serve") if each.pid != command.pid]
    assert not any("libtorch" in each.path for part in parts for each in part.memory_maps())
    parts[0].kill()
    wait_for(lambda: not any(each.is_running() for each in parts), "the old parts to end", 60)
    assert complaint(*site_of(federation.kit("north"))) == ""

    command.kill()
    wait_for(lambda: not federation.running("server"), "every process to end", 60)
    assert "offline" in federation.call("server", "status", code=1)
    federation.start_server()
    assert federation.status()["serving"]

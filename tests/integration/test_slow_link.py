"""Uploads that take longer than Flower allows, on a clock that the tests move."""

from datetime import timedelta

import httpx
import pytest
from flwr.app import ConfigRecord
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.inflatable.inflatable_object import get_object_tree

from can_flower.hosting.flower import superlink, supernode
from server_app.cli.main import execute


def test_the_server_takes_a_part_that_was_an_hour_under_way(tmp_path, monkeypatch):
    for patch in (superlink.SECONDS_FOR_A_PART, superlink.AGE_OF_A_SIGNATURE):
        monkeypatch.setattr(patch.owner, patch.name, patch.original)  # So that each is put back.
    assert execute(["federation", "init", str(tmp_path), "--server", "127.0.0.1:8000", "--sites", "north"]) == 0
    link = superlink.SuperLink(*(tmp_path / "server" / name for name in ("ca.crt", "server.crt", "server.key")))
    run, part = link.start_run()[0], ConfigRecord({"a": 1})
    session = link.state.start_session(run)
    link.state.preregister_object_tree(get_object_tree(part), session)

    later = in_memory_corestate.now() + timedelta(hours=1)
    monkeypatch.setattr(in_memory_corestate, "now", lambda: later)

    assert link.state.store_object(run, session, part.object_id, part.deflate())


def link_that_needs(seconds, tried):
    def request(client, path, timeout):
        tried.append(httpx.Timeout(timeout).read)
        if tried[-1] < seconds:
            raise httpx.ReadTimeout("")

    return supernode._with_timeouts(request)


def test_a_site_waits_ever_longer_for_a_parts_receipt_and_remembers_how_long():
    request = link_that_needs(200, tried := [])

    request(None, path=superlink.PUSH_PART)
    request(None, path=superlink.PUSH_PART)

    assert tried == [20, 40, 80, 160, 320, 320]


@pytest.mark.parametrize(("route", "tries"), [(superlink.PUSH_PART, 7), (superlink.PULL, 1)])
def test_a_request_that_never_gets_through_is_left_to_flower(route, tries):
    with pytest.raises(httpx.ReadTimeout):
        link_that_needs(10**6, tried := [])(None, path=route)
    assert len(tried) == tries

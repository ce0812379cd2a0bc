"""Asks a test's own server for each of its SuperLink's routes: python -m tests.system.knock ADDRESS CA [KEY]."""

import json
import re
import ssl
import sys
from pathlib import Path

import httpx
from fastapi.routing import iter_route_contexts
from flwr.superlink.main import create_app

from can_flower.hosting import greeting, keys
from can_flower.hosting.flower import signatures
from server_app.hosting import control


def routes():
    """Those of Flower's own routing table, and the gate's."""
    listed = [(method, route.path) for route in iter_route_contexts(create_app().routes) for method in route.methods]
    ours = [("POST", greeting.ROUTE), ("GET", control.STATUS_ROUTE), ("POST", control.RUN_ROUTE)]
    return [(method, re.sub("{.*?}", "1", path)) for method, path in listed] + ours


def knock(address, authority, key=None, asked=None):
    """The status of each answer, by method and path."""
    trust, answers = ssl.create_default_context(cafile=authority), {}
    with httpx.Client(base_url=f"https://{address}", verify=trust, trust_env=False, timeout=60) as client:
        for method, path in asked or routes():
            headers = {"x-forwarded-for": "127.0.0.1", "content-type": "application/protobuf"}
            headers |= signatures.sign(key) if key else {}
            answers[f"{method} {path}"] = client.request(method, path, headers=headers).status_code
    return answers


if __name__ == "__main__":
    print(json.dumps(knock(*sys.argv[1:3], *[keys.read_private(Path(each)) for each in sys.argv[3:]])))

"""A Flower app whose rounds only echo a payload: what a round costs on stock Flower."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

PROJECT = """\
[project]
name = "noop"
version = "1.0.0"
[tool.flwr.app]
publisher = "can-flower"
[tool.flwr.app.components]
serverapp = "noop_app:server"
clientapp = "noop_app:client"
[tool.flwr.app.config]
size = 0
rounds = 0
out = ""
"""

server = ServerApp()
client = ClientApp()


@client.train()
def echo(message: Message, context: Context) -> Message:
    """Flower stores equal content once, so each reply must differ, as trained models do."""
    (payload,) = message.content.array_records["payload"].to_numpy_ndarrays()
    changed = payload + np.uint8(1 + context.node_id % 255)
    return Message(RecordDict({"payload": ArrayRecord([changed])}), reply_to=message)


@server.main()
def rounds(grid: Grid, context: Context) -> None:
    seconds = []
    for _ in range(int(context.run_config["rounds"])):
        payload = np.random.default_rng().integers(256, size=int(context.run_config["size"]), dtype=np.uint8)
        started, content = time.monotonic(), RecordDict({"payload": ArrayRecord([payload])})
        replies = grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()], timeout=600)
        if not all(reply.has_content() for reply in replies):
            raise RuntimeError("A no-op message failed.")
        seconds.append(time.monotonic() - started)
    Path(str(context.run_config["out"])).write_text(json.dumps(seconds))

"""A site's log of all that it has sent or refused."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from can_flower.messages import Payload


def contents(payload: Payload) -> dict[str, Any]:
    """The values themselves, which are few, and the bytes of each bundle."""
    return payload.values | {name: f"{len(bundle.data)} bytes of tensors" for name, bundle in payload.bundles.items()}


def log(path: Path, kind: str, envelope: dict[str, Any], **outcome: Any) -> None:
    """The envelope is as it came, since one that is malformed is logged too."""
    history = envelope.get("history")
    place = {"task": len(history) if isinstance(history, list) else None}
    place |= {key: envelope[key] for key in ("round", "exchange") if envelope.get(key)}
    line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "run": envelope.get("run"), "kind": kind}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"{json.dumps(line | place | outcome)}\n")

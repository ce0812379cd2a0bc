"""The end of a site's audit log, in plain words."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from can_flower.console import printable
from can_flower.data.resources import format_bytes

BYTES_READ, ENTRIES_SHOWN = 2**19, 100
SENT = {
    "query.describe": "which classes it has",
    "image_total class_counts held_out_counts backlog correction_counts usable_images admitted": "counts of pictures",
    "active_features": "counts of the features that its pictures have",
    "moments": "sums over its pictures' features",
    "label_check label_sums own_label_check labels_against_head": "figures for a check of its labels",
    "patch_spread patch_clusters": "sums over small patches of its pictures",
    "amendment": "the corrections and erasures, as sums",
    "rebuild": "word that its ledger is rebuilt",
    "train local_model adaptation": "a model that it has trained on its pictures",
    "evaluate profile expertise": "scores of a model on its pictures",
    "query.calibrate": "figures on how sure the model is here",
}
"""What a site has sent, by the names of the exchanges, or their kinds."""
WORDS = {name: words for names, words in SENT.items() for name in names.split()}
EVENTS = {
    "query.close": "The run ended, and the site deleted its working copies of the pictures.",
    "model": "Received a model with {classes:,} classes.",
    "erase": "Pictures marked for erasure: {pictures:,}.",
    "spare": "Pictures no longer marked for erasure: {pictures:,}.",
    "leave": "The site asked to leave the federation.",
    "rebuild": "Pictures declared as learnt: {pictures:,}.",
}


def in_words(path: Path) -> list[dict[str, str]]:
    """Return the last entries, newest first. Like entries that follow each other become one."""
    entries = []
    for text, alike in groupby(_lines(path), key=_sentence):
        lines = list(alike)
        sent = sum(line.get("bytes", 0) for line in lines if "held" in line and line["kind"] not in EVENTS)
        figures = [f"{len(lines):,} times"] * (len(lines) > 1) + [format_bytes(sent)] * bool(sent)
        entries.append({"time": lines[-1]["time"], "text": printable(text), "figures": ", ".join(figures)})
    return entries[::-1][:ENTRIES_SHOWN]


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the whole lines at the end of the log. The first may be cut off, and the last still being written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - BYTES_READ))
        for line in file:
            with suppress(ValueError):
                if isinstance(entry := json.loads(line), dict) and not _only_unmasks(entry):
                    yield entry


def _only_unmasks(line: dict[str, Any]) -> bool:
    """Return whether a line is of the last step of a masked sum, which is told as a part of that sum."""
    return line.get("exchange") == "unmask" and "held" in line


def _sentence(line: dict[str, Any]) -> str:
    if "refused" in line:
        return f"Refused a request of the server, because {line['refused']}"
    if "failed" in line:
        return f"Could not answer the server, because {line['failed']}"
    if line["kind"] in EVENTS:
        return EVENTS[line["kind"]].format_map(line)
    name = line.get("exchange") or line["kind"]
    what = WORDS.get(name, f"its answer to the method's request {name!r}")
    masked = ", masked so that the server sees only the total" * bool(line.get("masked"))
    noise = f", with noise (ε = {line['epsilon']:.3g})" if line.get("epsilon") else ""
    return f"Sent {what}{noise}{masked}."

"""Groups: pictures that belong together, such as those of one patient."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

KEYWORDS = ("auto", "none", "folder", "top")
"""The values of ``data.group`` that name no column."""
KINDS = (
    *(
        "patient|patienten|paciente|pat|pt|mrn|medicalrecord",
        "subject|subj|person|participant|individual|donor|animal",
        "group",
        "case|study|exam",
    ),
    *("lesion|specimen|slide|wsi", "sequence|seq|burst|event|series|video"),
)
"""What ties pictures together, the widest first."""
NUMBER = "(id|uid|uuid|instanceuid|no|nr|nbr|num|number|code|key)"
NUMBERED = "observation|encounter|visit|scan|sample|plant|tree|leaf|object|track|clip"
"""These tie pictures together only as ids, and are the narrowest."""
FEWEST = 8
"""Fewer folders in the classes, or fewer values under a heading such as "lesion", are more likely kinds than groups."""
NO_ID = re.compile(r"|na|n/a|<na>|#n/a|nan|null|none|unknown|anon|anonymous|anonymi[sz]ed|-1|\?|-")


def width_rank(heading: str) -> int:
    """Return the place in ``KINDS`` of what a column's heading names, or the length of that list."""
    letters = _letters(heading)
    if re.fullmatch(f"({NUMBERED}){NUMBER}s?", letters):
        return len(KINDS) - 1
    forms = (f"(anon|de)?({kind})({NUMBER}|name)?s?|id({kind})" for kind in KINDS)
    return next((rank for rank, form in enumerate(forms) if re.fullmatch(form, letters)), len(KINDS))


def is_plain(heading: str, cells: Sequence[str]) -> bool:
    """Return whether a column plainly holds groups: patients, ids of another kind, or many values of such a kind."""
    return width_rank(heading) < len(KINDS) and (has_ids(heading) or len(set(cells)) >= FEWEST)


def has_ids(heading: str) -> bool:
    """Return whether a heading says that its column holds patients or ids. One such as "animal" may hold classes."""
    return width_rank(heading) == 0 or bool(re.search(f"^id|{NUMBER}s?$", _letters(heading)))


def normal_id(text: str) -> str:
    """Return a group's id however a spreadsheet has spelt it, or an empty string for a stand-in such as ``NA``."""
    text = re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", unicodedata.normalize("NFKC", text).strip().casefold())
    return "" if NO_ID.fullmatch(text) else text


def sparing_classes(chosen: np.ndarray, labels: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Return a choice of images to keep out of training, less the ties of any class that it would take whole."""
    return chosen & ~np.isin(ties, ties[~np.isin(labels, labels[~chosen])])


def digests(names: Sequence[str]) -> np.ndarray | None:
    """Return a number for each image, given its group's name, or ``None`` if all names are empty.

    A group's number is positive and depends on its name alone. An image without a group gets a negative one of its own.
    """
    if not any(names):
        return None
    known = {name: _digest(name) for name in set(names) if name}
    return np.array([known.get(name, -1 - row) for row, name in enumerate(names)], dtype=np.int64)


def _letters(heading: str) -> str:
    return re.sub(r"[\W_\d]", "", heading.lower())


def _digest(name: str) -> int:
    return 1 + int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8]) // 4

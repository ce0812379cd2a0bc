"""Classes whose names are so alike that they may be one. The rule of ``class_names`` keeps them apart."""

import difflib
import json
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence

from can_flower.console import some_of
from can_flower.data.class_names import key

NEIGHBOURS = 20
"""A name is compared with so many that follow it, in alphabetical order from its start and from its end."""
LIKENESS = 0.75
"""The least fraction of their letters that a word and its misspelling share."""


def warnings(
    sources: Collection[Collection[str]], spellings: Sequence[Sequence[str]] = (), among: Collection[str] | None = None
) -> list[str]:
    """Name the twins of these sources' classes, or only of those ``among``, with the setting that joins them.

    Classes that ``data.spellings`` lists are meant as they are, and so are letters of which one source has both cases.
    """
    declared = {spelling for group in spellings for spelling in group}
    names = sorted({name for source in sources for name in source})
    concerned, lines = set(names if among is None else among), []

    def is_meant(pair: Sequence[str]) -> bool:
        both_cases = pair[0].casefold() == pair[1].casefold() and any(set(pair) <= set(each) for each in sources)
        return both_cases or declared.issuperset(pair)

    if pairs := [pair for pair in twins(names) if concerned.intersection(pair) and not is_meant(pair)]:
        listed = some_of([f"{one!r} and {other!r}" for one, other in pairs])
        remedy = f"If two are one class, start again with the right name first in: {_setting(spellings, pairs[0])}"
        lines.append(f"These classes are spelt nearly alike, and are kept apart: {listed}. {remedy}")
    if found := [(name, parts) for name, parts in compounds(names) if name in concerned and name not in declared]:
        listed = some_of([f"{name!r} ({' and '.join(map(repr, parts))})" for name, parts in found])
        name, parts = found[0]
        remedy = f"To count it as one of them, start again with: {_setting(spellings, [parts[0], name])}"
        lines.append(f"A label that names several classes is a class of its own: {listed}. {remedy}")
    return lines


def twins(names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the pairs of names that differ only in accents, gaps or leading zeros, or by a slip in one word."""
    words = {name: _words(name) for name in names}
    pairs = set()
    for direction in (1, -1):
        ordered = sorted(words, key=lambda name: ("".join(words[name])[::direction], name))
        for place, one in enumerate(ordered):
            near = ordered[place + 1 : place + 1 + NEIGHBOURS]
            pairs |= {(min(one, other), max(one, other)) for other in near if _are_alike(words[one], words[other])}
    return sorted(pairs)


def compounds(names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each name that is two other names in a row, or a list of them, with those names."""
    by_key = {key(name): name for name in names}
    for name in names:
        text = key(name)
        halves = [[text[: gap.start()], text[gap.end() :]] for gap in re.finditer(" ", text)]
        for parts in (re.split(r"\s*[,;|/+&]\s*| and ", text), text.split(), *halves):
            if len(set(parts)) > 1 and all(part in by_key for part in parts):
                yield name, [by_key[part] for part in parts]
                break


def _words(name: str) -> list[str]:
    """Split a name into words, numbers and signs, without case, accents, leading zeros or a question mark."""
    letters = unicodedata.normalize("NFD", key(name).casefold())
    bare = re.sub(r"[\u0300-\u036f?]", "", letters) or letters
    return [re.sub(r"^0+(?=\d)", "", word) for word in re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?|\S", bare)]


def _are_alike(ours: list[str], theirs: list[str]) -> bool:
    if ours == theirs or ("".join(ours) == "".join(theirs) and "".join(ours).isalpha()):
        return True
    if len(ours) != len(theirs):
        return False
    unequal = [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]
    return len(unequal) == 1 and _is_slip(*unequal[0])


def _is_slip(one: str, other: str) -> bool:
    """Return whether one word may be the other mistyped. Few slips hit the first letter, and ``un`` or ``ab`` do."""
    if one[0] != other[0] or min(len(one), len(other)) < 3 or not (one + other).isalpha():
        return False
    matcher = difflib.SequenceMatcher(None, one, other)
    shared = matcher.quick_ratio()
    return shared == 1 or (shared >= LIKENESS and matcher.ratio() >= LIKENESS)


def _setting(spellings: Sequence[Sequence[str]], joined: Sequence[str]) -> str:
    """Spell ``data.spellings`` for a shell, with these names as one more class, or added to the class of either."""
    others = [group for group in spellings if set(group).isdisjoint(joined)]
    same = [spelling for group in spellings if group not in others for spelling in group]
    groups = [*others, list(dict.fromkeys([*same, *joined]))]
    return shlex.quote(f"data.spellings={json.dumps(groups, ensure_ascii=False, separators=(',', ':'))}")

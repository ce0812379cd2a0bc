"""The one rule for which labels mean the same class. docs/guide/data.md states it for users."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from can_flower.config import DataSettings, normal_name

NO_LABEL = re.compile(r"|NA|N/A|n/a|<NA>|NaN|nan|NULL|null|\\N|#N/A|#(REF|VALUE|NUM|NULL|DIV/0)!|#NAME\?")
"""What R, pandas, databases and spreadsheets write into an empty cell."""
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
JOINERS = "\u200c\u200d"
"""Invisible, but part of the spelling in Persian and in emoji."""
TYPEWRITER = str.maketrans("\u2018\u2019“”\u2010\u2011\u2012\u2013—\u2212。、", "''\"\"------.,", JOINERS)
"""The quotes, dashes and stops that a word processor or an input method puts in the place of typed ones."""


class Naming:
    """Finds the class that a label means.

    ``spellings`` is ``data.spellings``. A run also gives its ``classes``, and as ``aliases`` the names that they once
    had. All of these keep their own spelling, so two that the rule would join stay apart. Which of them a label finds
    depends on no other label, as a privacy budget needs.
    """

    def __init__(
        self,
        spellings: Sequence[Sequence[str]] = (),
        classes: Iterable[str] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        own = {name: name for name in classes}
        self._stored = own | {old: now for old, now in (aliases or {}).items() if old not in own}
        self._declared = {spelling for group in spellings for spelling in group}
        undeclared = _Index({name: now for name, now in self._stored.items() if name not in self._declared})
        known = dict(self._stored)
        for group in spellings:
            found = (self._stored.get(spelling) or undeclared.find(spelling) for spelling in group)
            name = next(filter(None, found), group[0])
            known |= {spelling: name for spelling in group if spelling not in self._stored}
        self._index = _Index(known)

    def find(self, label: str) -> str | None:
        """Return the known class that this label means, if there is one."""
        return self._index.find(label)

    def names_of(self, labels: Iterable[str]) -> dict[str, str]:
        """Map each label to its class. A new class takes its plainest spelling, and of those the most frequent."""
        counts, names, new = Counter(labels), {}, defaultdict(list)
        for label in counts:
            if name := self.find(label):
                names[label] = name
            else:
                new[key(label)].append(label)
        for group in new.values():
            best = min(group, key=lambda label: (label != _plain(label), -counts[label], label.swapcase()))
            names |= dict.fromkeys(group, _visible(best) or best)
        return {label: names[label] for label in counts}

    def is_missing(self, label: str) -> bool:
        """Return whether a table's cell says that its picture has no label. A known class's name never does."""
        text = _visible(label)
        return bool(NO_LABEL.fullmatch(text)) and not (text in self._declared or label in self._stored)

    def reading(self, data: DataSettings) -> DataSettings:
        """Return the settings under which a source keeps the run's classes, where the rule would drop or join some."""
        uses = Counter(map(key, self._stored))
        odd = [name for name in self._stored if uses[key(name)] > 1 or NO_LABEL.fullmatch(_visible(name))]
        added = [[name] for name in sorted(odd) if name not in self._declared]
        return data.model_copy(update={"spellings": [*data.spellings, *added]}) if added else data


class _Index:
    """Looks a label up among known spellings: as it is, else by its plain form, and else by its key."""

    def __init__(self, known: Mapping[str, str]) -> None:
        self._exact = known
        self._plain = {_plain(spelling): name for spelling, name in reversed(list(known.items()))}
        self._keyed = {key(spelling): name for spelling, name in reversed(list(known.items()))}

    def find(self, label: str) -> str | None:
        return self._exact.get(label) or self._plain.get(_plain(label)) or self._keyed.get(key(label))


@lru_cache(maxsize=2**15)
def key(label: str) -> str:
    """Return the text that all spellings of a class share.

    It is the plain form, without case, and with a space between words. One letter keeps its case, also when it is
    doubled, since ``a`` and ``A`` or ``Aa`` and ``AA`` are classes of their own.
    """
    text = re.sub(r"(?<=[^\W_])[_ ]+(?=[^\W_])", " ", _plain(label))
    text = re.sub(r"(?<=[^\W\d_])-(?=[^\W_])", " ", text)
    return text if re.fullmatch(r"(\w)\1?", text, re.IGNORECASE) else text.casefold()


def describe_joined(names: Mapping[str, str]) -> list[str]:
    """Say of each label that ``names_of`` has given another name what it is read as."""
    return [f"{label!r} as {name!r}" for label, name in names.items() if label != name]


@lru_cache(maxsize=2**15)
def _plain(label: str) -> str:
    """Return a label as one would type it: narrow, unquoted, with no full stop, and a whole number without a point."""
    text = normal_name("".join(map(_in_usual_width, _visible(label)))).translate(TYPEWRITER)
    if re.search(r"\w", text):
        text = re.sub(r"""^(["'])(.+)\1$""", r"\2", text.rstrip(".,;:! ")).strip().rstrip(".,;:! ")
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", text) and float(text).is_integer():  # As numpy.savetxt writes it.
        return str(int(float(text)))
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", text)


@lru_cache(maxsize=2**15)
def _visible(label: str) -> str:
    """Return a label without control or invisible characters, and with single spaces between its words."""
    label = COLOUR_CODE.sub("", label)
    return normal_name(" ".join("".join(filter(_shows, label)).split()).strip(JOINERS))


def _shows(character: str) -> bool:
    """Return whether a character adds to a name. The invisible tags beyond U+FFFF tell flags apart."""
    is_control = unicodedata.category(character) in ("Cc", "Cf") and character <= "\uffff"
    return not is_control or character.isspace() or character in JOINERS


def _in_usual_width(character: str) -> str:
    """Undo only the width of a character. Other compatible forms, such as the ² of x², have a meaning."""
    has_other_width = unicodedata.decomposition(character).startswith(("<wide>", "<narrow>"))
    return unicodedata.normalize("NFKC", character) if has_other_width else character

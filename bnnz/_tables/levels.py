"""Match values to the levels of a category, or to class labels, however a file typed them."""

import contextlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import warn

MOST_SHOWN = 3  # examples in one message


def positions(values: Any, levels: Sequence[Any], ignore_spelling: bool = False) -> np.ndarray:
    """Each value's position among the levels, or -1 if it is missing or matches none.

    A value that is not itself a level matches the one level that a CSV file could have turned into
    it. pandas reads the codes 1, 2 and A as text, but a later file without A as integers.
    """
    codes, distinct = pd.factorize(pd.Series(values, dtype=object))
    exact = {level: place for place, level in enumerate(levels)}
    found = [exact.get(value, -1) for value in distinct]
    for key in (_content, _spelling) if ignore_spelling else (_content,):
        if -1 in found:
            alike = _grouped(levels, key)
            sole = {own: exact[group[0]] for own, group in alike.items() if len(group) == 1}
            pairs = zip(found, distinct, strict=True)
            found = [sole.get(key(value), -1) if place < 0 else place for place, value in pairs]
    return np.array([*found, -1])[codes]


def warn_of_similar(where: str, levels: Iterable[Any]) -> None:
    """Name any levels that differ only in case, spaces or Unicode form."""
    texts = (level for level in levels if isinstance(level, str))
    if similar := [group for group in _grouped(texts, _spelling).values() if len(group) > 1]:
        more = f", and {len(similar) - MOST_SHOWN} more such sets" * (len(similar) > MOST_SHOWN)
        warn(
            f"{where} holds {' and '.join(map(shown, similar[:MOST_SHOWN]))}{more}, which differ "
            "only in case, spaces or Unicode form, and count as different. If they are the same, "
            "spell them alike, as with .str.normalize('NFKC').str.strip().str.lower()."
        )


def shown(values: list[Any]) -> str:
    """A list of values, with escapes if two of them would otherwise look the same."""
    looks = {unicodedata.normalize("NFKC", repr(value)) for value in values}
    return repr(values) if len(looks) == len(values) else ascii(values)


def _grouped(levels: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for level in levels:
        groups[key(level)].append(level)
    return groups


def _content(value: Any) -> Hashable:
    """The same for "01", 1 and 1.0; for "TRUE" and True; and for any other value and its text."""
    text = str(value).strip()
    with contextlib.suppress(InvalidOperation):
        if "_" not in text and (number := Decimal(text)).is_finite():
            return number
    return text.lower() if text.lower() in ("true", "false") else text


def _spelling(value: Any) -> str:
    return "".join(unicodedata.normalize("NFKC", str(value)).casefold().split())

"""Read a column of text as categories."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pullback.core.schema import loose
from pullback.files.numbers import MISSING

# What pandas.read_csv takes for a missing cell, and so a model that was trained on its result.
_MISSING_TO_PANDAS = {*MISSING, "None", "#NA", "-NaN", "-nan"} - {"?"}


def unquoted(word: str) -> str:
    """Take off the single quotes that Weka and SQL put around text."""
    return word[1:-1] if len(word) > 2 and word[0] == word[-1] == "'" else word


def _respelled(text: pa.Array, spell: Callable[[list[str], np.ndarray], list[Any]]) -> pd.Series:
    """Apply `spell` to the different words of `text` and their counts."""
    coded = text.dictionary_encode()
    codes = coded.indices.to_numpy()
    words = spell(coded.dictionary.to_pylist(), np.bincount(codes))
    return pd.Series(np.array(words, dtype=object)[codes])


def tidy(text: pa.Array) -> pd.Series:
    """Strip words, and give those that differ only in case or spaces their usual spelling.

    Single letters keep their case, since "a" and "A" are often two codes.

    Examples
    --------
    >>> tidy(pa.array(["TCP", " tcp", "tcp", "'udp'", "?"])).tolist()
    ['tcp', 'tcp', 'tcp', 'udp', nan]
    """

    def spell(words: list[str], counts: np.ndarray) -> list[Any]:
        words = [unquoted(word.strip()) for word in words]
        totals = pd.Series(counts, words).groupby(level=0, sort=False).sum()
        keys = {word: loose(word) if len(word) > 1 else word for word in totals.index}
        usual: dict[str, str] = {}
        for word in totals.sort_values(ascending=False, kind="stable").index:
            usual.setdefault(keys[word], word)
        return [np.nan if word in MISSING else usual[keys[word]] for word in words]

    return _respelled(text, spell)


def verbatim(text: pa.Array, keeps_gaps: bool = False) -> pd.Series:
    """Read words as pandas does. With `keeps_gaps`, only an empty cell is missing."""
    gaps = {""} if keeps_gaps else _MISSING_TO_PANDAS
    return _respelled(text, lambda words, _: [np.nan if w in gaps else w for w in words])


def among(text: pa.Array, known: Sequence[Any]) -> pd.Series:
    """Read words whose categories are `known`, and which may look like missing cells."""
    exact, near = set(known), set(map(loose, known))

    def spell(word: str) -> Any:
        if word in exact:
            return word
        tidied = unquoted(word.strip())
        is_gap = tidied in _MISSING_TO_PANDAS or tidied in MISSING
        return np.nan if is_gap and (not word or loose(word) not in near) else tidied

    return _respelled(text, lambda words, _: list(map(spell, words)))

"""Settle a file's decimal mark. A cell such as 4.250 is *in doubt*: it reads both ways."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pullback.core.reading import Reading
from pullback.files import numbers
from pullback.files.numbers import OTHER_MARK

_FEW = 12  # different values


@dataclass
class Evidence:
    """What some columns show of the mark.

    Attributes
    ----------
    sure : the marks of columns that can only be measurements, each with a cell that shows it
    likely : the marks of columns that could also hold codes, such as 1,2 for two choices
    doubts : for each character, a cell in doubt that no other cell of its column explains
    """

    sure: dict[str, str] = field(default_factory=dict)
    likely: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    many_commas: bool = False  # a column with likely commas has too many values for a few codes
    in_integers: bool = False  # a doubt stands in a column that held only integers in training

    def hear(self, name: str, text: pa.Array, lines: np.ndarray, is_numeric: bool) -> bool:
        """Add a column, which `is_numeric` if training said so. Tell whether it is in doubt."""
        if not (numbers.holds(text, ".") or numbers.holds(text, ",")):
            return False
        words = text.unique()
        words = words.filter(~numbers.is_gap(words))
        fits = {mark: numbers.fits(words, mark) for mark in OTHER_MARK}
        if not is_numeric and 2 * (fits["."] | fits[","]).sum() <= len(words):
            return False  # a text column

        def cell(which: np.ndarray) -> str:
            word = words[int(which.argmax())]
            return f"line {lines[pc.index(text, word).as_py()]}, column {name!r}: {word.as_py()!r}"

        shows = {mark: fits[mark] & ~fits[other] for mark, other in OTHER_MARK.items()}
        mark = max(shows, key=lambda mark: shows[mark].sum())
        if shows[mark].any():
            is_few = len(words) <= min(_FEW, len(text) / 2)
            codes = r"^\d+([.,]\d+)?$" if is_few else r"^\d{1,3}([.,]\d{1,2})?$"
            is_sure = is_numeric or not pc.all(pc.match_substring_regex(words, codes)).as_py()
            (self.sure if is_sure else self.likely).setdefault(mark, cell(shows[mark]))
            self.many_commas |= mark == "," and len(words) > _FEW
            return False
        doubts = {c: fits[c] & numbers.marks(pc.match_substring(words, c)) for c in OTHER_MARK}
        self.doubts = {c: cell(which) for c, which in doubts.items() if which.any()} | self.doubts
        return any(which.any() for which in doubts.values())


def find_decimal(
    columns: Iterable[tuple[str, pa.Array]],
    lines: np.ndarray,
    separator: str | None,
    trained: Reading | None = None,
    integers: Collection[str] = (),
) -> str | None:
    """Return the mark of the named, stripped `columns`, or None if no cell depends on it.

    With `trained`, they are known to hold numbers, and those in `integers` held only whole ones.

    Examples
    --------
    >>> kilos, picks = pa.array(["7.803", "1.250"]), pa.array(["1,2", "3"])
    >>> find_decimal([("kg", kilos), ("picks", picks)], np.array([2, 3]), ",")
    '.'
    """
    found, columns = Evidence(), list(columns)
    usual = "," if separator == ";" else "."
    has_commas = any(numbers.holds(text, ",") for _, text in columns)
    for name, text in columns:
        found.in_integers |= found.hear(name, text, lines, trained is not None) and name in integers
        if "." in found.sure and not has_commas:
            break  # nothing can say otherwise
    if len(found.sure) == 2:
        if separator == ",":
            return "."  # the commas are in quotes, and are likelier to be lists
        raise ValueError(
            f"{found.sure['.']} has a decimal point, and {found.sure[',']} a decimal comma; say "
            "which is meant with --decimal, and read a column of codes with --text."
        )
    if not found.doubts:
        shown = list(found.sure or found.likely)
        return usual if len(shown) == 2 else shown[0] if shown else None
    mark = _in_spite_of_doubt(found, separator, trained)
    if mark is None:
        raise ValueError(
            f"{next(iter(found.doubts.values()))} may have a decimal mark or a thousands "
            "separator; say which is the decimal mark with --decimal . or --decimal ,"
        )
    return mark


def _in_spite_of_doubt(
    found: Evidence, separator: str | None, trained: Reading | None
) -> str | None:
    if found.sure:
        (mark,) = found.sure
        # Quoted commas must not turn a plain 7.803 into thousands.
        is_odd = trained is None and mark == separator == "," and "." in found.doubts
        return None if is_odd else mark
    if trained is not None and trained.decimal is not None:
        is_alike = separator == trained.separator or None in (separator, trained.separator)
        return trained.decimal if is_alike else None
    if separator == ";":
        return "," if list(found.likely) == list(found.doubts) == [","] else None
    if "," in found.doubts:
        return "." if list(found.likely) == ["."] else None
    if "," in found.likely and (separator != "," or found.many_commas):
        return None
    return None if found.in_integers and separator != "," else "."

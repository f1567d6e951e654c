"""Read text as numbers, with a given decimal mark."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
# Words that are real categories in a text column, and mean something else among numbers.
_GAPS = [*map(str.casefold, MISSING), "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"]
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_CURRENCY = r"[\s\xa0]*[$€£¥][\s\xa0]*"
OTHER_MARK = {".": ",", ",": "."}


def _pattern(point: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACERS}]\d{{3}})+)"
    size = rf"(?:(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?|inf|infinity)"
    sign, money = f"[+{_MINUS}-]?", f"(?:{_CURRENCY})?"
    number = rf"(?:{sign}{money}|{_CURRENCY}{sign}){size}(?:{_CURRENCY}|[\s\xa0\x{{202f}}]*%)?"
    return rf"(?i)^(?:{number}|'{number}'|{money}\({money}{size}(?:{_CURRENCY}|%)?\)|true|false)$"


_PATTERNS = {mark: _pattern(mark, other) for mark, other in OTHER_MARK.items()}


def marks(mask: pa.Array) -> np.ndarray:
    """Convert an Arrow mask."""
    return np.asarray(mask.to_numpy(zero_copy_only=False), dtype=bool)


def _stripped(text: Any) -> pa.Array:
    return pc.utf8_trim_whitespace(pa.array(text, pa.string()) if isinstance(text, list) else text)


def fits(text: pa.Array, decimal: str) -> np.ndarray:
    """Mark the stripped cells that are numbers with this decimal mark."""
    return marks(pc.match_substring_regex(text, _PATTERNS[decimal]))


def is_gap(text: Any) -> np.ndarray:
    """Mark the cells that stand for a missing number."""
    return marks(pc.is_in(pc.utf8_lower(_stripped(text)), pa.array(_GAPS)))


def is_number(text: Any) -> np.ndarray:
    """Mark the cells that are numbers with either mark."""
    text = _stripped(text)
    return fits(text, ".") | fits(text, ",")


def is_number_or_gap(text: Any) -> np.ndarray:
    """Mark the cells that a column of numbers can hold."""
    return is_number(text) | is_gap(text)


def holds(text: pa.Array, character: str) -> bool:
    """Tell whether any cell holds a character."""
    return bool(pc.any(pc.match_substring(text, character)).as_py())


def parse(text: pa.Array, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Read stripped `text` with the given decimal mark. Return the numbers and the failures.

    Examples
    --------
    >>> numbers, failed = parse(pa.array(["1.234,5", "12%", "(3 €)", "?", "n.a."]), ",")
    >>> numbers.tolist(), failed.tolist()
    ([1234.5, 0.12, -3.0, nan, nan], [False, False, False, False, True])
    """
    if decimal == "." or not holds(text, "."):
        plain = text if decimal == "." else pc.replace_substring(text, ",", ".")
        try:  # the usual case, many times faster
            return _floats(plain), np.zeros(len(text), bool)
        except pa.ArrowInvalid:
            pass
    coded = text.dictionary_encode()
    words, codes = pc.utf8_lower(coded.dictionary), coded.indices.to_numpy()
    valid, percent = fits(words, decimal), marks(pc.match_substring(words, "%"))
    digits = pc.if_else(valid, words, "nan")
    for old, new in (
        ("^true$", "1"),
        ("^false$", "0"),
        (rf"[({_MINUS}]", "-"),
        (rf"[\s$€£¥%){OTHER_MARK[decimal]}{_SPACERS}]", ""),
        (",", "."),
    ):
        digits = pc.replace_substring_regex(digits, old, new)
    numbers = _floats(digits) / np.where(percent, 100, 1)
    return numbers[codes], (~valid & ~is_gap(words))[codes]


def _floats(text: pa.Array) -> np.ndarray:
    return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True))


def as_written(numbers: np.ndarray, text: pa.Array, decimal: str) -> np.ndarray:
    """Give a column the type that pandas would: bool, int64, or else float64."""
    if not len(numbers) or not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        return numbers
    if pc.all(pc.is_in(pc.utf8_lower(text), pa.array(["true", "false"]))).as_py():
        return numbers.astype(bool)
    return numbers if holds(text, decimal) else numbers.astype(np.int64)

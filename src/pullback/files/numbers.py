"""Read columns of text as numbers or categories, in the number format that a file uses."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pandas as pd

from pullback.core.schema import loose

MISSING = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
# Words that are real categories in a text column, and mean something else among numbers.
_NOT_NUMBERS = [*map(str.casefold, MISSING), "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"]
_WORDS = {"true": "1", "false": "0"}
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_CURRENCY = r"\s*[$€£¥]\s*"


def _pattern(point: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACERS}]\d{{3}})+)"
    return rf"[+-]?(?:(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?|inf|infinity)"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse(text: pd.Series, decimal: str) -> tuple[pd.Series, pd.Series]:
    """Read stripped `text` with the given decimal mark. Return the numbers and the failures.

    Examples
    --------
    >>> numbers, failed = parse(pd.Series(["1.234,5", "12%", "?", "n.a."]), ",")
    >>> numbers.tolist(), failed.tolist()
    ([1234.5, 0.12, nan, nan], [False, False, False, True])
    """
    if decimal == ".":
        try:  # the usual case, many times faster
            plain = text.astype("string[pyarrow]").astype("float64[pyarrow]").astype(float)
            return plain, pd.Series(False, index=text.index)
        except ValueError:
            pass
    text = text.str.lower().replace(_WORDS).str.replace("\N{MINUS SIGN}", "-")
    missing, percent = text.isin(_NOT_NUMBERS), text.str.endswith("%")
    text = text.str.replace(rf"{_CURRENCY}|\s*%$", "", regex=True)
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    valid = text.str.fullmatch(_PATTERNS[decimal])
    group = "," if decimal == "." else "."
    text = text.where(valid, "nan").str.replace(f"[{group}{_SPACERS}]", "", regex=True)
    numbers = text.str.replace(",", ".").astype(float)
    return numbers.mask(percent, numbers / 100), ~valid & ~missing


def is_number(text: pd.Series) -> pd.Series:
    """Mark the cells that are numbers in either format."""
    return parse(text, ".")[0].notna() | parse(text, ",")[0].notna()


def has_commas(columns: pd.DataFrame) -> bool:
    """Tell whether any cell holds a comma."""
    return any(text.str.contains(",").any() for _, text in columns.items())


def find_decimal(columns: pd.DataFrame) -> str:
    """Choose the decimal mark that reads more cells. The index holds line numbers."""
    votes, doubt = {".": 0, ",": 0}, None
    for name, text in columns.items():
        (point, no_point), (comma, no_comma) = parse(text, "."), parse(text, ",")
        if (no_point & no_comma).mean() > 0.5:
            continue  # a text column
        votes["."] += int((no_comma & ~no_point).sum())
        votes[","] += int((no_point & ~no_comma).sum())
        differs = text[(point != comma) & point.notna() & comma.notna()]
        if len(differs) and doubt is None:
            doubt = f"line {differs.index[0]}, column {name!r}: {differs.iloc[0]!r}"
    if doubt and votes["."] == votes[","]:
        raise ValueError(
            f"{doubt} may have a decimal mark or a thousands separator; "
            "say which with --decimal . or --decimal ,"
        )
    return "," if votes[","] > votes["."] else "."


def as_numbers(text: pd.Series, decimal: str, required: bool) -> pd.Series | None:
    """Read a column as numbers. Return None if it is a text column, unless that is an error."""
    numbers, failed = parse(text, decimal)
    if not failed.any():
        return numbers
    # A few numbers among words are categories, such as 1, 2 and "more". Many are a measurement.
    mostly = numbers.count() > failed.sum() and numbers.nunique() > 12
    if required or mostly or numbers.count() > 20 * failed.sum():
        wrong = text[failed]
        advice = "" if required else f"; correct it, or pass --text {text.name!r}"
        raise ValueError(
            f"line {wrong.index[0]}, column {text.name!r}: {wrong.iloc[0][:60]!r} is not a "
            f"number with {decimal!r} as the decimal mark{advice}."
        )
    return None


def as_text(text: pd.Series, known: Collection[object] | None = None) -> pd.Series:
    """Read a column as categories.

    Unless the `known` categories are given, spellings that differ only in case or spaces become
    the most frequent one. Single letters keep their case, since "a" and "A" are often two codes.
    """
    text = text.mask(text.isin([word for word in MISSING if word not in (known or ())]), np.nan)
    if known is not None:
        return text
    spellings: dict[str, str] = {}
    merged = {
        word: spellings.setdefault(loose(word) if len(word) > 1 else word, word)
        for word in text.value_counts().index
    }
    return text if len(spellings) == len(merged) else text.map(merged)

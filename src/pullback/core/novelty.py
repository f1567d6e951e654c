"""Recognise a column of text whose values later rows will not repeat, and would be flagged for."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd

DATE = "holds dates"
FREE_TEXT = "holds free text"
IDENTIFIER = "looks like an identifier"

_ID_NAME = re.compile(r"(?i:unnamed: \d+|index|(.*[\W_])?(id|uuid|guid))|.*[a-z](Id|ID)")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(?:19|20)\d\d"
_DAY = "|".join(
    [
        rf"{_YEAR}[-/.]\d\d?[-/.]\d\d?",
        rf"\d\d?[-/.]\d\d?[-/.]{_YEAR}",
        r"\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d",
        rf"{_YEAR}[-/ ]?[QW]\d\d?|{_YEAR}[-/](?:0[1-9]|1[0-2])|\d\d?/{_YEAR}|Q[1-4][- ]{_YEAR}",
        rf"(?:\d\d?(?:st|nd|rd|th)?[-/. ]*)?{_MONTH}[-/, ]*"
        rf"(?:\d\d?(?:st|nd|rd|th)?[-/, ]+)?{_YEAR}",
        rf"\d\d?[-/ ]{_MONTH}[-/ ]\d\d",
    ]
)
_DATE = re.compile(rf"(?i)(?:[a-z]{{3,9}},? )?(?:{_DAY})(?:[T ,_]+\d\d?:?\d\d.*)?")
_TIME_KINDS = {"date", "datetime", "datetime64", "period", "time", "timedelta", "timedelta64"}


def has_id_name(name: Any) -> bool:
    """Tell a name such as "index", "user_id" or "orderId"."""
    return bool(_ID_NAME.fullmatch(str(name)))


def never_recurs(column: pd.Series) -> str | None:
    """Say why later rows would hold new values in a column that is not numeric, if they would.

    Examples
    --------
    >>> never_recurs(pd.Series(["3 Jan 2024", "4 Jan 2024"])), never_recurs(pd.Series(["a", "b"]))
    ('holds dates', None)
    """
    counts = column.value_counts()
    counts = counts[counts > 0]
    if pd.api.types.infer_dtype(list(counts.index[:100])) in _TIME_KINDS:
        return DATE
    words, n = [str(word).strip() for word in counts.index[:200]], int(counts.sum())
    if sum(bool(_DATE.fullmatch(word)) for word in words) > 0.9 * len(words):
        return DATE
    if n < 20 or len(counts) < 19:
        return None
    # The share of values that were seen once estimates that of new rows with an unseen one.
    is_sparse = (counts == 1).sum() > 0.2 * n
    if is_sparse and sum(" " in word for word in words) > len(words) / 2:
        return FREE_TEXT
    # A customer's few rows repeat a code, but the next customer has another.
    is_code = has_id_name(column.name) or all(re.search(r"\d", word) for word in words)
    return IDENTIFIER if is_sparse or (is_code and len(counts) > max(n / 7, 30)) else None

"""Keep a user's text from being run by the spreadsheet that opens our output."""

from __future__ import annotations

import re
from typing import Any


def inert(value: Any) -> Any:
    """Put an apostrophe before text that would be taken for a formula.

    Examples
    --------
    >>> inert("=1+1"), inert("-1"), inert("cat")
    ("'=1+1", '-1', 'cat')
    """
    if isinstance(value, str) and re.match(r"\s*[=+\-@](?!\d*\.?\d*\Z)|[\t\r]", value):
        return f"'{value}"
    return value

"""A model that is defined by the bytes of a file which holds no Python code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pandas as pd


class Portable:
    """A fitted classifier that is defined by the bytes `data`, with scikit-learn's attributes.

    Attributes
    ----------
    score_kind : what its scores are, where the format tells
    categories : the values that it knows in each named column that it encodes
    """

    format: ClassVar[str]
    feature_names_in_: list[str] | None = None
    score_kind: str | None = None
    holds_rows = False

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.categories: dict[str, pd.Index] = {}
        with self._failing("is not a readable"):
            self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data,)

    def _open(self) -> None:
        raise NotImplementedError

    @contextmanager
    def _failing(self, words: str = "the rows do not fit the") -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # each library has exceptions of its own
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ValueError(f"{words} {self.format} classifier ({reason})") from error

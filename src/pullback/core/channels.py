"""Where the channels of an image lie."""

from __future__ import annotations

from collections.abc import Sequence


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of one image's channels, 0 or 2, or None if it does not have three axes.

    Examples
    --------
    >>> [channel_axis(shape) for shape in ((3, 32, 32), (32, 32, 3), (3, 2, 2), (28, 28))]
    [0, 2, 0, None]
    """
    if len(shape) != 3:
        return None
    first, middle, last = shape
    if first <= 4 and middle == last != first:
        return 0  # a tiny square
    return 2 if last < first else 0

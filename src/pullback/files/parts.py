"""Tell the training and test parts of a folder apart, by the names that people give them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Route = tuple[str, ...]  # the names on the way from a folder to a file in it

_WORDS = {
    "train": "train|training|trainset|trainval|trn|learn",
    "test": "test|testing|testset|tst",
    "validation": "val|valid|validation|validate|dev|eval|evaluation|holdout|heldout",
    "unlabelled": "unlabell?ed",
}
_AROUND = (
    r"set|subset|fold|data|dataset|split|seg|images?|imgs?|files?|folder|dir|part|of|small|\d+"
)


def part_named(name: str) -> str | None:
    """Return the part that a name suggests.

    Examples
    --------
    >>> [part_named(name) for name in ("seg_train", "TestSet", "val2017", "contest")]
    ['train', 'test', 'validation', None]
    """
    words = _words(name)
    found = (part for part, forms in _WORDS.items() if any(re.fullmatch(forms, w) for w in words))
    return next(found, None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def is_only_a_part(name: str) -> bool:
    """Tell "train_set" from "bullet_train"."""
    forms = "|".join([*_WORDS.values(), _AROUND])
    return part_named(name) is not None and all(re.fullmatch(forms, w) for w in _words(name))


class Place(NamedTuple):
    """A file's part, and its route without the names that only say so.

    The part is None in a folder that is not divided, and "other" beside the parts of one that is.
    """

    part: str | None
    route: Route


def divide(routes: Sequence[Route]) -> list[Place]:
    """Place each file. The last name of a route is never taken for a part.

    Examples
    --------
    >>> divide([("train", "cat", "1.png"), ("test", "cat", "2.png")])[1]
    Place(part='test', route=('cat', '2.png'))
    >>> divide([("train", "1.png"), ("truck", "2.png")])[0]
    Place(part=None, route=('train', '1.png'))
    """
    below: dict[Route, set[str]] = defaultdict(set)
    holds_files = {route[:-1] for route in routes}
    for folder in holds_files:
        for depth, name in enumerate(folder):
            below[folder[:depth]].add(name)

    def is_divided(folder: Route) -> bool:
        parts = {name: part_named(name) for name in below[folder]}
        plain = {part for name, part in parts.items() if is_only_a_part(name)}
        named = set(parts.values())
        # Alone among other names, "train" is a class, unless it holds folders and no files.
        has_classes = any(
            is_only_a_part(name) and part == "train" and (*folder, name) not in holds_files
            for name, part in parts.items()
        )
        is_all = None not in named and (len(named) > 1 or bool(plain))
        return is_all or has_classes or ("train" in plain and len(plain) > 1)

    divided = {folder for folder in list(below) if is_divided(folder)}

    def place(folder: Route) -> Place:
        cuts = [depth for depth in range(len(folder)) if folder[:depth] in divided]
        if not cuts:
            return Place(None, folder)
        # A lone folder above the parts, such as an archive leaves, names nothing.
        start = next((d for d in range(cuts[0]) if len(below[folder[:d]]) > 1), cuts[0])
        rest = tuple(name for d, name in enumerate(folder) if d >= start and d not in cuts)
        return Place(part_named(folder[cuts[0]]) or "other", rest)

    places = {folder: place(folder) for folder in holds_files}
    return [Place(places[r[:-1]].part, (*places[r[:-1]].route, r[-1])) for r in routes]


def choose(parts: set[str | None], wanted: str) -> str | None:
    """Pick the part to read for "train" or "test", among the `parts` that a folder has."""
    order = ["train"] if wanted == "train" else ["test", "validation", "train"]
    found = [part for part in [*order, None] if part in parts]
    if not found and len(parts) > 1:
        raise ValueError(f"has the parts {sorted(map(str, parts))}, and none to {wanted} on.")
    return found[0] if found else next(iter(parts))


def refuse_unnamed(names: Sequence[str]) -> None:
    """Refuse folders that look like parts, but whose names do not say which is which."""
    raise ValueError(
        f"has the folders {sorted(names)[:4]}, which may be its training and test parts; name "
        "them train and test, or pass the one that is meant."
    )

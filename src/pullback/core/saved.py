"""The part of a saved defence that answers without torch. ``docs/files.md`` has the format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from pullback.core import archive, atlas
from pullback.core.archive import prefixed, section
from pullback.core.arrays import on_device
from pullback.core.calibration import Calibration
from pullback.core.codec import Codec
from pullback.core.guard import Guard
from pullback.core.mixture import Mixture
from pullback.core.parts import Certifier, Projector
from pullback.core.reading import Reading
from pullback.core.schema import Schema
from pullback.core.threat import Threat

Arrays = dict[str, np.ndarray]


def describe(guard: Guard) -> tuple[dict[str, Any], Arrays]:
    """Describe all of a guard but its manifold and its classifier."""
    description = {
        "schema": asdict(guard.codec.schema),
        "reading": guard.reading and asdict(guard.reading),
        "classes": {"values": guard.classes.tolist(), "dtype": guard.classes.dtype.str},
        "threat": guard.threat.as_json(),
        "calibration": guard.calibration and asdict(guard.calibration),
        "threshold": guard.threshold,
        "purify": guard.purify,
        "keeps_gaps": guard.keeps_gaps,
    }
    mixture = guard.certifier.state() if isinstance(guard.certifier, Mixture) else {}
    return description, prefixed(guard.codec.state(), "columns") | prefixed(mixture, "mixture")


@contextmanager
def checking(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever a forged or foreign file raises into one error."""
    try:
        yield
    except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path}: is not a sound defence ({error}).") from error


def rebuild(
    description: dict[str, Any],
    parts: Arrays,
    projector: Projector,
    certifier: Certifier | None,
    device: Any = None,
) -> Guard:
    """Undo `describe`, given the manifold's `projector` and `certifier`."""
    layout = description["schema"]
    for name in "categories", "originals":  # JSON's keys are text
        layout[name] = {int(column): value for column, value in layout[name].items()}
    codec = Codec.from_state(Schema(**layout), section(parts, "columns"))
    if mixture := section(parts, "mixture"):
        certifier = Mixture.from_state(mixture, codec.schema)
    values, dtype = description["classes"]["values"], np.dtype(description["classes"]["dtype"])
    reading, calibration = description["reading"], description["calibration"]
    guard = Guard(
        codec,
        Threat.from_json(description["threat"], codec.scale),
        np.array(values, dtype=str if dtype.kind == "U" else dtype),
        projector,
        certifier,
        float(description["threshold"]),
        calibration and Calibration(**calibration),
        reading and Reading(**reading),
        purify=bool(description["purify"]),
        keeps_gaps=bool(description["keeps_gaps"]),
        device=device,
    )
    usual = on_device(codec.usual[None], device)
    guard.judge(usual)  # raises unless the widths agree
    if guard.logits(usual).shape[1] > len(values):
        raise ValueError("it has classes without names")
    return guard


def load_alone(path: str | os.PathLike[str]) -> Guard | None:
    """Open a defence, or return None if it needs torch, for a model or a manifold that searches."""
    description, parts = archive.read(path)
    with checking(path):
        if description["estimator"] or description["manifold"]["kind"] != "Atlas":
            return None
        return rebuild(description, parts, *atlas.from_state(section(parts, "manifold")))

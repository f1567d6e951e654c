"""The saved file: tensors and a JSON description in one safetensors file, with a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pullback.core.arrays import Array, on_device
from pullback.core.atomic import replacing

FORMAT = "pullback-defense"
VERSION = 3


def write(
    path: str | os.PathLike[str], description: dict[str, Any], tensors: dict[str, Array]
) -> None:
    """Save atomically."""
    tensors = {name: on_device(part, None) for name, part in tensors.items()}
    text = json.dumps(description, default=lambda number: number.item())  # NumPy's own scalars
    metadata = {"format": FORMAT, "version": str(VERSION), "description": text}
    metadata["sha256"] = _digest(text, tensors)
    write_tensors(path, tensors, metadata)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the description and the tensors. Nothing in the file is executed."""
    tensors, metadata = read_tensors(path, "saved defence")
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path}: holds tensors, but is not a saved defence.")
    if metadata.get("version") not in [str(n + 1) for n in range(VERSION)]:
        raise ValueError(
            f"{path}: has format version {metadata.get('version')!r}, and this release "
            f"reads up to {VERSION}; upgrade pullback."
        )
    text = metadata.get("description", "")
    if metadata.get("sha256") != _digest(text, tensors):
        raise ValueError(f"{path}: is damaged; its checksum does not match.")
    return _current(json.loads(text), tensors), tensors


def _current(description: dict[str, Any], tensors: dict[str, Array]) -> dict[str, Any]:
    """Fill in what earlier versions lack. Nothing else needs to know of them."""
    description.get("schema", {}).setdefault("originals", {})
    if (about := description.get("estimator")) and "calling" not in about:
        about["calling"] = {"scores": about.get("output")}
    # A flow's budget is the first of its numbers.
    stored = (tensors[n] for n in ("manifold.epsilon", "manifold.numbers") if n in tensors)
    budget = next(stored, np.ones(1)).flat[0]
    threat = {"rules": {}, "norm": "2", "epsilon": float(budget), "is_relative": False}
    unset = dict.fromkeys(["reading", "calibration", "false_positive_rate", "class_weight"])
    return unset | {"threat": threat, "certifier": "auto"} | description


def write_tensors(
    path: str | os.PathLike[str], tensors: dict[str, Array], metadata: dict[str, str]
) -> None:
    """Save a safetensors file atomically, from arrays of any kind, on any device."""
    tensors = {name: np.array(on_device(part, None), order="C") for name, part in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def read_tensors(
    path: str | os.PathLike[str], kind: str
) -> tuple[dict[str, Array], dict[str, str]]:
    """Return what `write_tensors` saved. `kind` names the file in an error."""
    Path(path).open("rb").close()  # for the system's own error if it is absent or unreadable
    try:
        with safetensors.safe_open(path, "np") as file:
            # Copies, so that the tensors do not change when the file does.
            tensors = {name: np.array(file.get_tensor(name)) for name in file.offset_keys()}
            return tensors, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path}: is not a {kind}, or is cut short ({error}).") from None


def section(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Select the tensors named ``prefix.name``, by name."""
    start = f"{prefix}."
    return {name[len(start) :]: part for name, part in tensors.items() if name.startswith(start)}


def prefixed(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Name tensors so that `section` finds them."""
    return {f"{prefix}.{name}": part for name, part in tensors.items()}


def _digest(text: str, tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, part in sorted(tensors.items()):
        digest.update(
            f"{name} torch.{part.dtype} {list(part.shape)}".encode()
        )  # as torch spells it
        digest.update(np.ravel(part).view(np.uint8).data)
    return digest.hexdigest()

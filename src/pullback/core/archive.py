"""The saved file: tensors and a JSON description in one safetensors file, with a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pullback.core.atomic import replacing

FORMAT = "pullback-defense"
VERSION = 3


def write(
    path: str | os.PathLike[str], description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Save atomically."""
    text = json.dumps(description, default=lambda number: number.item())  # NumPy's own scalars
    metadata = {"format": FORMAT, "version": str(VERSION), "description": text}
    metadata["sha256"] = _digest(text, tensors)
    write_tensors(path, tensors, metadata)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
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
    return json.loads(text), tensors


def write_tensors(
    path: str | os.PathLike[str], tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    """Save a safetensors file atomically, from tensors on any device and in any layout."""
    tensors = {name: part.detach().cpu().contiguous().clone() for name, part in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read_tensors(
    path: str | os.PathLike[str], kind: str
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return what `write_tensors` saved. `kind` names the file in an error."""
    Path(path).open("rb").close()  # for the system's own error if it is absent or unreadable
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copies, so that the tensors do not change when the file does.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            return tensors, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: is not a {kind}, or is cut short ({error}).") from None


def section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Select the tensors named ``prefix.name``, by name."""
    start = f"{prefix}."
    return {name[len(start) :]: part for name, part in tensors.items() if name.startswith(start)}


def prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Name tensors so that `section` finds them."""
    return {f"{prefix}.{name}": part for name, part in tensors.items()}


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, part in sorted(tensors.items()):
        digest.update(f"{name} {part.dtype} {list(part.shape)}".encode())
        if part.numel():
            digest.update(part.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

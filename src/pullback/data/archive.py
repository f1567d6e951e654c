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

from pullback.data.atomic import replacing

FORMAT = "pullback-defense"
VERSION = 1


def write(
    path: str | os.PathLike[str], description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Save atomically."""
    tensors = {name: part.cpu().contiguous().clone() for name, part in tensors.items()}
    text = json.dumps(description, default=lambda number: number.item())  # NumPy's own scalars
    metadata = {"format": FORMAT, "version": str(VERSION), "description": text}
    metadata["sha256"] = _digest(text, tensors)
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description and the tensors. Nothing in the file is executed."""
    Path(path).open("rb").close()  # for the system's own error if it is absent or unreadable
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path}: holds tensors, but is not a saved defence.")
            if metadata.get("version") != str(VERSION):
                raise ValueError(
                    f"{path}: has format version {metadata.get('version')!r}, and this release "
                    f"reads version {VERSION}; upgrade pullback."
                )
            # Copies, so that the defence does not change when the file does.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: is not a saved defence, or is cut short ({error}).") from None
    text = metadata.get("description", "")
    if metadata.get("sha256") != _digest(text, tensors):
        raise ValueError(f"{path}: is damaged; its checksum does not match.")
    return json.loads(text), tensors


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
            digest.update(part.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

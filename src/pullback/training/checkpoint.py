"""A training run's state in one safetensors file, so that resuming runs no code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pullback.core.archive import prefixed, read_tensors, section, write_tensors

State = dict[str, Tensor]


def write(path: Path, tensors: State, description: dict[str, Any]) -> None:
    """Save tensors and a JSON description, atomically."""
    write_tensors(path, tensors, {"training": json.dumps(description)})


def read(path: Path) -> tuple[State, dict[str, Any]]:
    """Return what `write` saved."""
    tensors, metadata = read_tensors(path, "training checkpoint")
    try:
        description = dict(json.loads(metadata["training"]))
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path}: is not a training checkpoint.") from None
    if "version" not in description and "run" in description:
        # Version 1 did not record the paper's setting for the MixMatch presets.
        description["also"] = {"setting": 1}
    return {name: torch.from_numpy(part) for name, part in tensors.items()}, description


def optimiser_state(optimiser: torch.optim.Optimizer) -> State:
    """Name each tensor of an optimiser's state."""
    state: State = {}
    for position, parts in optimiser.state_dict()["state"].items():
        state |= prefixed(parts, str(position))
    return state


def load_optimiser(optimiser: torch.optim.Optimizer, state: State) -> None:
    """Restore `optimiser_state`, into an optimiser with the same settings."""
    groups = optimiser.state_dict()["param_groups"]
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    nested = {}
    for position, weight in enumerate(weights):
        # Fused optimisers take the state's memory layout to be the weight's.
        if parts := section(state, str(position)):
            nested[position] = {
                name: torch.empty_like(weight).copy_(part) if part.ndim else part
                for name, part in parts.items()
            }
    optimiser.load_state_dict({"state": nested, "param_groups": groups})

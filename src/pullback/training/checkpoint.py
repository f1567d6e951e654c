"""A training run's state in one safetensors file, so that resuming runs no code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pullback.data.archive import prefixed, section
from pullback.data.atomic import replacing

State = dict[str, Tensor]


def write(path: Path, tensors: State, description: dict[str, Any]) -> None:
    """Save tensors and a JSON description, atomically."""
    tensors = {name: part.detach().cpu().contiguous().clone() for name, part in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, {"training": json.dumps(description)}))


def read(path: Path) -> tuple[State, dict[str, Any]]:
    """Return what `write` saved."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = dict(json.loads((file.metadata() or {})["training"]))
            return {name: file.get_tensor(name).clone() for name in file.offset_keys()}, description
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path}: is not a training checkpoint, or is cut short.") from None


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

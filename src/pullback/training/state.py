"""Use a model, or torch's global generator, and leave no trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pullback.models.modes import keeping_modes

_CPU = torch.device("cpu")


def _forked(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed what takes no generator, such as initialisation and dropout, for this block only."""
    with _forked(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def local(model: nn.Module) -> nn.Module:
    """Strip DDP, whose forward pass waits for the other processes and for a weight gradient."""
    inner = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    return inner.module if isinstance(inner, DistributedDataParallel) else model


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """Yield the model with constant weights, and undo what running it changes.

    The global generator is put back too, so successive blocks draw the same dropout masks.
    """
    model = local(model)
    saved = [(module, dict(module._buffers)) for module in model.modules()]
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        # Copies stand in for the buffers: writing old values back would invalidate any graph
        # that the caller has built and not yet differentiated.
        for module, buffers in saved:
            for name, buffer in buffers.items():
                module._buffers[name] = None if buffer is None else buffer.clone()
        # This also keeps the weights out of autocast's cache, and out of a compiled backward pass.
        for weight in learning:
            weight.requires_grad_(False)
        with _forked(device), keeping_modes(model):
            yield model
    finally:
        for weight in learning:
            weight.requires_grad_(True)
        for module, buffers in saved:
            for name, buffer in buffers.items():
                module._buffers[name] = buffer

"""Use a torch module, and give each of its parts its own mode back."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_LOCK = threading.RLock()  # one thread must not restore training mode under another


@contextmanager
def keeping_modes(module: nn.Module) -> Iterator[None]:
    """Restore the modes that the block changes."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Hold `module` in eval mode."""
    with _LOCK, keeping_modes(module):
        try:
            module.eval()
        except NotImplementedError:  # an exported program's mode is fixed
            for part in module.modules():
                part.training = False
        yield

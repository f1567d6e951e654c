"""Import a package that only some features need."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of pullback brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; install pullback with its [{extra}] extra."
        raise ModuleNotFoundError(message, name=error.name) from None

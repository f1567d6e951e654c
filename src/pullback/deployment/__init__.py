"""Put a fitted defence to work: on large files, as an ONNX graph, and inside ART."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("art", "onnx"):  # each needs an extra, so it loads on first use
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

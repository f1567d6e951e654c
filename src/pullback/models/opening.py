"""Read a user's model file, whatever its format."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from pullback.extras import require
from pullback.models.model import is_estimator
from pullback.models.stored import FORMATS

_RUNS_CODE = "pickle or joblib", "torch", "torch.export"


def model_format(path: Path) -> str | None:
    """Name a model file's format from its first bytes; None if it is no model."""
    with path.open("rb") as file:
        head = file.read(64)
    if head[4:9] == b"\0\0\0\0{":  # safetensors, whose first bytes can be anything
        return None
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
        return (
            "skops"
            if "schema.json" in names
            else "torch"
            if "data.pkl" in names
            else "torch.export"
        )
    if re.match(rb'\s*\{(\s*"|L.{8})learner', head, re.DOTALL):
        return "XGBoost"
    if re.match(rb"tree\r?\n", head):
        return "LightGBM"
    if head.startswith(b"\x08") or path.suffix.lower() == ".onnx":
        return "ONNX"
    if head.startswith(b"\x80\x02\x8a\x0a"):  # torch's format before it became a zip file
        return "torch"
    is_pickle = head.startswith(b"\x80") or {".pkl", ".pickle", ".joblib"} & set(path.suffixes)
    return "pickle or joblib" if is_pickle else None


def read_model(path: Path, trust: bool = False) -> Any:
    """Read a fitted classifier. Without `trust`, nothing in the file is run."""
    kind = model_format(path)
    if kind is None:
        raise ValueError("is not a skops, ONNX, XGBoost, LightGBM, pickle, joblib or torch model.")
    if kind in _RUNS_CODE and not trust:
        raise ValueError(
            f"is a {kind} file, which can run code when it is loaded; "
            "pass --trust if you trust its source, or save the model with skops or as ONNX."
        )
    if kind in FORMATS and kind != "ONNX":
        return FORMATS[kind](path.read_bytes())
    if kind == "skops" and not trust:
        from pullback.models import estimators  # skops imports all of scikit-learn

        model = estimators.loads(path.read_bytes())
    else:
        onnx = require("onnx", "onnx") if kind == "ONNX" else None
        try:
            # onnx takes in any weights that lie beside the file, and none from another folder.
            model = onnx.load(path, "protobuf").SerializeToString() if onnx else _run(path, kind)
        except Exception as error:  # the file's own code may raise anything
            raise ValueError(f"is not a readable {kind} model ({error})") from error
        model = FORMATS[kind](model) if onnx else model
    if not is_estimator(model) and not callable(model):
        raise ValueError(f"holds a {type(model).__name__}, not a classifier.")
    return model


def _run(path: Path, kind: str) -> Any:
    if kind == "torch.export":
        return torch.export.load(path).module()
    if kind == "torch":
        return torch.load(path, "cpu", weights_only=False)
    if kind == "skops":
        import skops.io

        return skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    import joblib

    return joblib.load(path)

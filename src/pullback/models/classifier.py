"""One view of a user's model, whether scikit-learn, torch or a plain function."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pullback.core.schema import UNSEEN, Schema, positions
from pullback.models.model import Model


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model that maps cells to labels and logits, in the order of `classes`.

    Attributes
    ----------
    calling : the model and how it is called, settled once so that no row depends on its batch
    notes : what the user should know of how that was settled
    """

    calling: Model
    schema: Schema
    classes: np.ndarray
    notes: tuple[str, ...] = ()

    @property
    def model(self) -> Any:
        """The model itself."""
        return self.calling.model

    @cached_property
    def _places(self) -> list[int]:
        """Where each of the model's classes stands in `classes`."""
        order = self.classes.tolist() if self.calling.classes is None else self.calling.classes
        return positions(list(order), self.classes.tolist())

    def logits(self, cells: Tensor) -> Tensor:
        """Return float64 logits shaped (n_rows, n_classes), with the model's gradient, if any."""
        kind = self.calling.scores
        if kind == "labels":
            index = self._labels(cells)[:, None]
            return (index == torch.arange(len(self.classes), device=cells.device)).double().log()
        raw = self._output(cells)
        scores = raw if isinstance(raw, Tensor) else torch.tensor(np.asarray(raw, dtype=float))
        scores = scores.to(cells.device, torch.float64)
        if scores.shape[1] == 1:
            rest = 1 - scores if kind == "probabilities" else torch.zeros_like(scores)
            scores = torch.cat([rest, scores], 1)
        if kind != "logits":
            scores = scores.clamp(min=1e-300).log() if kind == "probabilities" else -scores
        if self._places == list(range(len(self.classes))):
            return scores
        logits = scores.new_full((len(cells), len(self.classes)), -torch.inf)
        return logits.index_copy(1, torch.tensor(self._places, device=cells.device), scores)

    def labels(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's class index, and whether the model gave a usable answer."""
        if self.calling.decides or self.calling.scores == "labels":
            index = self._labels(cells)
            return index.clamp(min=0), index != UNSEEN
        top, index = self.logits(cells).max(1)
        return index, top.isfinite()

    def _output(self, cells: Tensor) -> Any:
        return self.calling.outputs(self.schema, cells)[str(self.calling.output or 0)]

    def _labels(self, cells: Tensor) -> Tensor:
        calling = self.calling
        labels = calling.labels(self.schema, cells) if calling.decides else self._output(cells)
        labels = labels.detach().cpu() if isinstance(labels, Tensor) else labels
        codes, found = pd.factorize(np.asarray(labels).ravel())
        own = getattr(self.model, "classes_", None)
        if own is None:  # it answers with names, or with their positions
            names = self.classes[self._places]
            counts = found.dtype.kind in "biuf" and names.dtype.kind in "OU"
            own = np.arange(len(names)) if counts else names
        places = np.array([*self._places, UNSEEN])[
            positions(found.tolist(), np.asarray(own).tolist())
        ]
        return torch.as_tensor(np.append(places, UNSEEN)[codes], device=cells.device)

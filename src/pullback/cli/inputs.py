"""The options that say how to read a user's rows and call a user's model."""

from __future__ import annotations

import csv
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from pullback.core.guard import Guard
    from pullback.files.intake import Intake
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader

FORMATS = "CSV, TSV, JSON Lines, Parquet, xlsx, .npz or a folder of images"


def _option(panel: str, meaning: str, *names: str) -> Any:
    return typer.Option(*names, help=meaning, rich_help_panel=panel)


Target = Annotated[
    str | None, typer.Option(help="A table's label column: a name, a position, or 'last'.")
]
Decimal = Annotated[
    Literal[".", ","] | None,
    _option("Files", "The decimal mark, for a file that leaves it in doubt."),
]
Encoding = Annotated[
    str | None, _option("Files", "Of a text file, such as cp1252. UTF-8 if unset.")
]
Header = Annotated[
    bool | None,
    _option("Files", "Whether a table has one, if that is in doubt.", "--header/--no-header"),
]
ModelPath = Annotated[
    Path | None, _option("Model", "A fitted classifier: skops, ONNX, XGBoost or LightGBM.")
]
Trust = Annotated[
    bool, _option("Model", "Load a pickle, joblib or torch model, which can run code.", "--trust")
]
Classes = Annotated[str | None, _option("Model", "Its classes in its own order: normal,attack.")]
ModelOutput = Annotated[str | None, _option("Model", "The output that holds its scores.")]
ModelScores = Annotated[
    Literal["logits", "probabilities", "labels"] | None, _option("Model", "What its scores are.")
]
ModelLayout = Annotated[
    str | None, _option("Model", "How it takes images, such as 'channels last' or 'flat'.")
]
ModelPixels = Annotated[Literal["1", "255"] | None, _option("Model", "Its value for a full byte.")]
ModelMissing = Annotated[
    float | None, _option("Model", "The value that stands for a missing cell; nan for none.")
]


@dataclass(frozen=True)
class ModelFile:
    """A model's file, if one is given, and the options on how to call it."""

    path: Path | None
    trust: bool = False
    classes: str | None = None
    model_output: str | None = None
    model_scores: str | None = None
    model_layout: str | None = None
    model_pixels: str | None = None
    model_missing: float | None = None

    def open(self) -> Any:
        """Read the model. Without a file, refuse the options and return None."""
        if self.path is None:
            given = {part.name: getattr(self, part.name) for part in fields(self)}
            refuse_ignored("no model is given", **given)
            return None
        from pullback.files.errors import about
        from pullback.models.opening import read_model

        with about(self.path):
            return read_model(self.path, self.trust)

    def for_rows(self, model: Any, rows: Labelled) -> Any:
        """Join the options to the opened `model`."""
        if model is None:
            return None
        from pullback.models.model import Model

        factor = None
        if rows.X.ndim == 2:
            image_options = {"model_pixels": self.model_pixels, "model_layout": self.model_layout}
            refuse_ignored("the rows are not images", **image_options)
        elif self.model_pixels is not None:
            factor = int(self.model_pixels) / (1 if rows.X.max() <= 1 else 255)
        return Model(
            model,
            self._classes(),
            self.model_output,
            self.model_scores,
            self.model_layout,
            factor,
            self.model_missing,
            rows_from="folder" if rows.reading.from_folder else "file",
        )

    def _classes(self) -> list[str] | None:
        if self.classes is None:
            return None
        return [name.strip() for name in next(csv.reader([self.classes]), [])]


def refuse_ignored(cause: str, **options: Any) -> None:
    """Refuse the first of `options` that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} would be ignored: {cause}.")


def intake(model: Any) -> Intake | None:
    """Gather what a model reveals of its columns."""
    if model is None:
        return None
    from pullback.files.intake import Intake
    from pullback.models import boosters, columns

    model = boosters.callable_form(model)
    return Intake(columns.names(model), columns.width(model), columns.categories(model))


def following(reader: Reader, guard: Guard, target: str | None = None) -> Reader:
    """Read later rows as those that `guard` was fitted to."""
    from pullback.core.reading import Training

    return reader.following(Training.of(guard.codec, guard.reading), target)

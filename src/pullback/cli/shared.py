"""Options and helpers that several subcommands use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import Progress

Decimal = Annotated[
    Literal[".", ","] | None,
    typer.Option(help="The decimal mark, for a file that leaves it in doubt."),
]
Target = Annotated[str, typer.Option(help="The label column: a name, a position, or 'last'.")]
Scale = Annotated[Literal["auto", "standard", "none"], typer.Option(help="The units of distance.")]
Model = Annotated[Path | None, typer.Option(help="A fitted classifier, saved with skops.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds everything random.")]
Device = Annotated[str | None, typer.Option(help="A torch device, such as cuda.")]


@contextmanager
def progress_bar(title: str, total: float | None = 1) -> Iterator[Callable[[float], None]]:
    """Yield a function that reports how much of `total` is done, on standard error."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)


def check_output(out: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    from pullback.data.atomic import check_destination

    check_destination(out)
    for path in filter(None, inputs):
        if out.resolve() == path.resolve() or (
            out.is_file() and path.is_file() and out.samefile(path)
        ):
            raise ValueError(
                f"{out}: is also another of this run's files, and would be overwritten."
            )


def load_model(path: Path | None) -> Any:
    """Read the classifier given as ``--model``."""
    if path is None:
        return None
    from pullback.data import estimators
    from pullback.data.files import about

    with about(path):
        model = estimators.loads(path.read_bytes())
        if not hasattr(model, "predict"):
            raise ValueError(f"holds a {type(model).__name__}, not a classifier.")
    return model

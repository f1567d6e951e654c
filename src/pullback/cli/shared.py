"""Options and helpers that several subcommands use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress, TextColumn

from pullback.report.terminal import say

Scale = Annotated[Literal["auto", "standard", "none"], typer.Option(help="The units of distance.")]
Scheduler = Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds everything random.")]
Device = Annotated[str | None, typer.Option(help="A torch device, such as cuda.")]


@contextmanager
def progress_bar(
    title: str, total: float | None = 1, unit: str = ""
) -> Iterator[Callable[..., None]]:
    """Yield a function that reports how much is done, and any new total, on standard error.

    A log gets no bar. With a `unit` to count in, it gets a line every ten seconds.
    """
    console, last = Console(stderr=True), time.monotonic()
    count = [TextColumn(f"{{task.completed:,.0f}} {unit}")] if unit else []
    columns = *Progress.get_default_columns(), *count
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total)

        def report(done: float, total: float | None = None) -> None:
            nonlocal last
            bar.update(task, completed=done, total=total)
            if unit and not console.is_terminal and time.monotonic() > last + 10:
                last = time.monotonic()
                say(console, f"{title}: {done:,}{f' of {total:,}' if total else ''} {unit}")

        yield report


def check_output(out: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    from pullback.core.atomic import check_destination

    check_destination(out)
    check_apart(out, *inputs)


def check_apart(out: Path, *inputs: Path | None) -> None:
    """Refuse an output that is an input, or lies in one."""
    for path in filter(None, inputs):
        # A link may lie in the folder, or lead there.
        places = out.resolve(), out.parent.resolve() / out.name
        if path.is_dir() and any(place.is_relative_to(path.resolve()) for place in places):
            raise ValueError(f"{out}: lies in the input folder {path}; write it elsewhere.")
        if out.resolve() == path.resolve() or (
            out.is_file() and path.is_file() and out.samefile(path)
        ):
            raise ValueError(
                f"{out}: is also another of this run's files, and would be overwritten."
            )

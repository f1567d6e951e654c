"""The ``pullback`` command. Each subcommand imports what it needs when it runs."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

from pullback.cli import evaluate, harden, learning, predict, topology
from pullback.report.terminal import say

app = typer.Typer(
    help="Make a classifier hard to fool, with a certified radius for every row.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so users' rows
)
for command in (
    harden.demo,
    harden.harden,
    predict.predict,
    evaluate.evaluate,
    predict.export,
    topology.audit,
):
    app.command()(command)
reproduce = typer.Typer(help="Rerun the two papers' experiments.", no_args_is_help=True)
reproduce.command("topology")(topology.reproduce)
learning.register(app, reproduce)
app.add_typer(reproduce, name="reproduce")


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """Unwind on a job scheduler's SIGTERM as on Ctrl-C, so that no draft of an output stays."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(arguments: list[str] | None = None) -> None:
    """Run the command, and turn bad input into one line and a non-zero exit."""
    if arguments is None:  # the process is ours
        # Searching torch's and SciPy's new objects for cycles takes a quarter of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    errors = Console(stderr=True)
    with warnings.catch_warnings(), _tidy_when_terminated():
        warnings.showwarning = lambda message, *_, **__: say(errors, f"warning: {message}")
        try:
            app(arguments, prog_name="pullback")
        except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
            if isinstance(error, OSError) and error.filename:
                say(errors, f"error: {os.fsdecode(error.filename)}: {error.strerror}")
            else:
                say(errors, "error: " + " ".join(str(error).split("\n")))
            sys.exit(1)

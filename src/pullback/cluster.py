"""Run tasks in order, here or on a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from pullback.extras import require

Result = TypeVar("Result")


def in_order(
    function: Callable[[Any, Any], Result], shared: Any, tasks: Iterable[Any], scheduler: Any = None
) -> Iterator[Result]:
    """Yield ``function(shared, task)`` for each task.

    `scheduler` is the address of a Dask scheduler, or a Dask client. Each worker gets `shared`
    once, and the tasks of a worker that dies are run again.

    Examples
    --------
    >>> list(in_order(pow, 2, [3, 4]))
    [8, 16]
    """
    if scheduler is None:
        yield from (function(shared, task) for task in tasks)
        return
    dask = require("distributed", "dask")
    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            client = stack.enter_context(dask.Client(scheduler, set_as_default=False))
        # A task's result can be made again if its worker dies; scattered data cannot.
        held = client.submit(_Box(shared).open, pure=False)
        pending: deque[Any] = deque()
        # Enough to keep every thread busy, and few enough that waiting results take little memory.
        window = 4 * max(sum(client.nthreads().values()), 2)
        try:
            for task in tasks:
                pending.append(client.submit(_Box(task).give, function, held, pure=False))
                if len(pending) >= window:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except dask.KilledWorker as error:
            raise OSError(f"a task keeps killing its worker: {error}") from error


class _Box:
    """Hides a value from Dask, which would search it for tasks and rebuild its dataclasses."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def open(self) -> Any:
        return self.value

    def give(self, function: Callable[[Any, Any], Any], shared: Any) -> Any:
        return function(shared, self.value)

"""One arithmetic for NumPy's arrays, torch's tensors and ndonnx's, which record an ONNX graph.

The rest of `core` calls the array API standard through `namespace`. Whatever depends on the
kind of array is here. ndonnx's are *lazy*: they have no values to branch on, and no length.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

import numpy as np
from array_api_compat import is_ndonnx_array, is_torch_array

Array: TypeAlias = Any

# Numbers in the largest temporary. On a CPU it should stay in cache; a GPU wants few launches.
_CPU_BLOCK = 1 << 18
_GPU_BLOCK = 1 << 26
_LARGE_MATRIX = 1 << 12  # numbers, past which reading each matrix once beats gathering it


def _numpy_vecdot(a: Array, b: Array, axis: int = -1) -> Array:
    return np.vecdot(a, b) if axis == -1 else np.einsum("nk...,nk...->n...", a, b)


def _torch_vecdot(a: Array, b: Array, axis: int = -1) -> Array:
    if axis == -1 or not a.shape[1]:
        return (a * b).sum(axis)
    total = a[:, 0] * b[:, 0]
    for first, second in zip(a.unbind(1)[1:], b.unbind(1)[1:], strict=True):
        total.addcmul_(first, second)
    return total


# Each namespace is the standard's, with a quicker or more exact way for a few of its functions.
_NUMPY = SimpleNamespace(
    **vars(np)
    | {
        "min": np.minimum.reduce,
        "max": np.maximum.reduce,
        "sum": np.add.reduce,
        "any": np.logical_or.reduce,
        "take": np.ndarray.take,
        "argmin": np.ndarray.argmin,
        "reshape": np.ndarray.reshape,
        "clip": lambda x, low, high: np.minimum(y := np.maximum(x, low), high, out=y),
        "vecdot": _numpy_vecdot,
    }
)


@cache
def _torch() -> Any:
    import array_api_compat.torch as xp

    quicker = {
        "maximum": lambda a, b: a.clamp(min=b),
        "minimum": lambda a, b: a.clamp(max=b),
        "clip": lambda x, low, high: x.clamp(low, high),
        "take": lambda x, index, axis: x.index_select(axis, index),
        "take_along_axis": lambda x, index, axis: x.gather(axis, index),
        "argmin": lambda x, axis: x.min(axis).indices,
        "vecdot": _torch_vecdot,
    }
    return SimpleNamespace(**vars(xp) | quicker)


@cache
def _ndonnx() -> Any:
    import ndonnx as xp
    from spox.opset.ai.onnx import v21 as op

    def reduction(operator: Any) -> Any:  # ndonnx's own add passes for NaN, and for empty axes
        return lambda x, axis: xp.asarray(operator(x.unwrap_spox(), op.const([axis]), keepdims=0))

    def copysign(a: Array, b: Array) -> Array:
        return xp.where(b < 0, -a, a)

    exact = {
        "min": reduction(op.reduce_min),
        "max": reduction(op.reduce_max),
        "any": lambda x, axis: xp.sum(xp.astype(x, xp.float64), axis=axis) > 0,
        "matmul": lambda a, b: xp.asarray(op.matmul(a.unwrap_spox(), b.unwrap_spox())),
        "copysign": copysign,
        # onnxruntime has it only in float32.
        "asinh": lambda x: copysign(xp.log(abs(x) + xp.sqrt(x * x + 1)), x),
    }
    return SimpleNamespace(**vars(xp) | exact)


def namespace(x: Array) -> Any:
    """Return the array API standard's functions for `x`."""
    if isinstance(x, np.ndarray):
        return _NUMPY
    return _torch() if is_torch_array(x) else _ndonnx()


def is_lazy(x: Array) -> bool:
    """Tell an array that only records what is done to it."""
    return not isinstance(x, np.ndarray) and is_ndonnx_array(x)


def on_device(x: Array, device: Any) -> Array:
    """Return `x` as a tensor on a torch `device`, or with None as a NumPy array."""
    if device is None:
        return x.detach().cpu().numpy() if is_torch_array(x) else np.asarray(x)
    return _torch().as_tensor(x, device=device)


def lasting(x: Array) -> AbstractContextManager[Any]:
    """Make tensors that can be cached: those of torch's inference mode refuse later gradients."""
    return _torch().inference_mode(False) if is_torch_array(x) else nullcontext()


def without_gradient(x: Array) -> Array:
    """Cut a tensor off from its graph."""
    return x.detach() if is_torch_array(x) else x


def like(value: Any, x: Array) -> Any:
    """Convert the NumPy arrays in `value`, however deep, to the kind and device of `x`."""
    if isinstance(value, Constants):
        return value.like(x)
    if isinstance(value, list):
        return [like(part, x) for part in value]
    if not isinstance(value, np.ndarray) or isinstance(x, np.ndarray):
        return value
    return namespace(x).asarray(value) if is_lazy(x) else on_device(value, x.device)


class Constants:
    """An object whose NumPy arrays follow the rows to their kind of array and their device."""

    def like(self, x: Array) -> Self:
        """Return a twin whose arrays are of the kind of `x`. On a CPU, they share memory."""
        if isinstance(x, np.ndarray) or "_is_twin" in self.__dict__:
            return self
        twins, key = self.__dict__.setdefault("_twins", {}), None if is_lazy(x) else x.device
        if key not in twins:
            twin = copy.copy(self)
            with lasting(x):
                twin.__dict__.update({name: like(part, x) for name, part in vars(twin).items()})
            twin.__dict__["_is_twin"] = True
            twins[key] = twin
        return twins[key]

    def __getstate__(self) -> dict[str, Any]:
        # Only what was given: anything cached is made again, for its own kind of array.
        return {
            n: v for n, v in vars(self).items() if n != "_twins" and not hasattr(type(self), n)
        } | {name: vars(self)[name] for name in getattr(self, "__dataclass_fields__", ())}


def blocks(x: Array, width: int, at_least: int = 1) -> Iterator[slice]:
    """Cut the rows of `x` into slices for work that needs `width` numbers a row."""
    room = _CPU_BLOCK if getattr(x, "is_cpu", True) else _GPU_BLOCK
    size = max(at_least, room // max(width, 1))
    size = math.ceil(len(x) / max(round(len(x) / size), 1)) or 1  # no small block at the end
    return (slice(start, start + size) for start in range(0, max(len(x), 1), size))


def select(value: Any, index: Any, axis: int = 0) -> Any:
    """Take the same rows from every array in a nest of tuples, which may hold None."""
    if type(value) is np.ndarray and type(index) is not slice:
        return value.take(index, axis)
    if isinstance(value, tuple):
        parts = [select(part, index, axis) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if value is None or type(index) is slice:
        return value if value is None else value[index]
    return namespace(value).take(value, index, axis=axis % value.ndim)


def in_blocks(function: Callable[..., Any], rows: tuple, width: int, at_least: int = 1) -> Any:
    """Apply `function` to blocks of `rows`, and join the array or arrays that it returns."""
    if is_lazy(rows[0]) or len(rows[0]) <= at_least:
        return function(*rows)
    parts = [function(*select(rows, cut)) for cut in blocks(rows[0], width, at_least)]
    if len(parts) == 1:
        return parts[0]
    concat = namespace(rows[0]).concat
    is_several = isinstance(parts[0], tuple)
    return tuple(map(concat, zip(*parts, strict=True))) if is_several else concat(parts)


def updated(
    values: Array, mask: Array, function: Callable[..., Array], *rows: Any, axis: int = 0
) -> Array:
    """Put ``function(*rows)`` in place of `values` at `mask`, and compute no more than that."""
    xp = namespace(values)
    if is_lazy(values):
        return xp.where(mask if values.ndim == 1 else mask[:, None], function(*rows), values)
    (index,) = xp.nonzero(mask)
    if len(index) == len(values):
        return function(*rows) if len(index) else values
    if len(index):
        values[index] = function(*select(rows, index, axis))
    return values


def lowered(values: Array, index: Array, others: Array) -> Array:
    """Lower ``values[index[i]]`` to ``others[i]``, wherever that is less."""
    if is_lazy(values):
        from spox.opset.ai.onnx import v21 as op

        parts = (part.unwrap_spox() for part in (values, index, others))
        return namespace(values).asarray(op.scatter_elements(*parts, reduction="min"))
    if is_torch_array(values):
        return values.scatter_reduce(0, index, others, "amin")
    np.minimum.at(values, index, others)
    return values


def by_group(function: Callable[[int, Array], Array], group: Array, rows: Array) -> Array:
    """Call ``function(number, rows)`` on each group's rows, and restore their order."""
    xp = namespace(rows)
    order = xp.argsort(group, stable=True)
    numbers, counts = np.unique(on_device(group, None), return_counts=True)
    ranked, ends = select(rows, order), counts.cumsum()
    spans = zip(numbers.tolist(), (ends - counts).tolist(), ends.tolist(), strict=True)
    parts = [function(number, ranked[start:end]) for number, start, end in spans]
    return select(xp.concat(parts), xp.argsort(order))


def picked_product(rows: Array, matrices: Array, index: Array, transposed: bool = False) -> Array:
    """Return ``rows[i] @ matrices[index[i]]`` for each i, or the same with their transposes."""
    xp, (_, k, d) = namespace(rows), matrices.shape
    if not is_lazy(rows) and k * d >= _LARGE_MATRIX and getattr(rows, "is_cpu", True) and len(rows):
        turned = matrices.mT if transposed else matrices
        return by_group(lambda number, group: group @ turned[number], index, rows)
    if is_torch_array(rows) and k and not transposed:  # a weighted look-up copies no matrix
        lines = index[:, None] * k + xp.arange(k, device=index.device)
        bag = xp.nn.functional.embedding_bag
        return bag(lines, matrices.flatten(0, 1), mode="sum", per_sample_weights=rows)

    def product(rows: Array, index: Array) -> Array:
        return each_product(rows, xp.take(matrices, index, axis=0), transposed)

    return in_blocks(product, (rows, index), k * d, at_least=64)


def each_product(rows: Array, matrices: Array, transposed: bool = False) -> Array:
    """Return ``rows[i] @ matrices[i]`` for each i, or the same with their transposes."""
    if isinstance(rows, np.ndarray):
        return np.matvec(matrices, rows) if transposed else np.vecmat(rows, matrices)
    if transposed and is_lazy(rows):
        return namespace(rows).matmul(matrices, rows[:, :, None])[:, :, 0]
    return namespace(rows).matmul(rows[:, None, :], matrices.mT if transposed else matrices)[
        :, 0, :
    ]


def length(x: Array) -> Array:
    """Return the length of each row, with a zero gradient at 0."""
    if is_torch_array(x):
        return x.norm(dim=-1)
    xp = namespace(x)
    return xp.sqrt(xp.vecdot(x, x))

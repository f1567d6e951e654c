"""Record tensor arithmetic as an ONNX graph.

`Value` answers to the few torch calls that the proof makes, so the exported proof is the code in
``manifolds.certificate`` itself. torch's own exporter would round constants to float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pullback.extras import require

onnx = require("onnx", "onnx")
_OPSETS = {"": 18, "ai.onnx.ml": 3}


class Graph:
    """The nodes and constants that have been recorded."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.constants: list[Any] = []

    def input(self, name: str, dtype: Any, shape: list[int]) -> Value:
        """Declare an input of any number of rows, each of `shape`."""
        self.inputs.append(_described(name, dtype, shape))
        return Value(self, name)

    def constant(self, value: Any) -> Value:
        """Store a tensor, an array or a list as it is, and a Python number as float64."""
        if isinstance(value, Value):
            return value
        value = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        array = np.asarray(value, np.float64 if isinstance(value, int | float) else None)
        name = f"pullback/constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return Value(self, name)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Record an operator with one output."""
        names, name = [self.constant(part).name for part in inputs], f"pullback/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [name], **attributes))
        return Value(self, name)

    def model(self, outputs: dict[str, tuple[Value, Any]], metadata: dict[str, str]) -> bytes:
        """Finish with one value a row, of the given type, in each named output."""
        last = [onnx.helper.make_node("Identity", [v.name], [n]) for n, (v, _) in outputs.items()]
        described = [_described(name, dtype, []) for name, (_, dtype) in outputs.items()]
        graph = onnx.helper.make_graph(
            self.nodes + last, "defense", self.inputs, described, self.constants
        )
        opsets = [onnx.helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        model = onnx.helper.make_model(
            graph, opset_imports=opsets, ir_version=8, producer_name="pullback"
        )
        onnx.helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


def _described(name: str, dtype: Any, shape: list[int]) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, ["rows", *shape])


def _operator(kind: str, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        return self.graph.node(kind, *((*others, self) if reflected else (self, *others)))

    return method


def _reduction(kind: str) -> Callable[[Value, int], Value]:
    return lambda self, axis: self.graph.node(kind, self, [axis], keepdims=0)


class Value:
    """A tensor in a `Graph`."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __matmul__, __neg__ = _operator("Div"), _operator("MatMul"), _operator("Neg")
    __lt__, __le__, __gt__ = _operator("Less"), _operator("LessOrEqual"), _operator("Greater")
    __and__, __or__, __invert__ = _operator("And"), _operator("Or"), _operator("Not")
    abs = __abs__ = _operator("Abs")
    sqrt, log, sign, isnan = map(_operator, ("Sqrt", "Log", "Sign", "IsNaN"))
    maximum, minimum, eq = map(_operator, ("Max", "Min", "Equal"))
    sum, amin, amax = map(_reduction, ("ReduceSum", "ReduceMin", "ReduceMax"))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: tuple, __: Any = None) -> Value:
        first, second = arguments
        if function is torch.linalg.vecdot:
            return (first * second).sum(-1)
        return getattr(first, function.__name__)(second)

    def __getitem__(self, index: Any) -> Value:
        """Take rows by their numbers, or add an axis as in ``[:, None]``."""
        if isinstance(index, tuple):
            return self.graph.node("Unsqueeze", self, [index.index(None)])
        return self.take(index, 0)

    def take(self, index: Any, axis: int) -> Value:
        """Select along an axis."""
        return self.graph.node("Gather", self, index, axis=axis)

    def reshape(self, *shape: int) -> Value:
        """Give each row a new `shape`."""
        return self.graph.node("Reshape", self, [0, *shape])

    def argmin(self) -> Value:
        """Find the first least column of each row."""
        return self.graph.node("ArgMin", self, axis=1, keepdims=0)

    def double(self) -> Value:
        """Convert to float64."""
        return self.graph.node("Cast", self, to=onnx.TensorProto.DOUBLE)

    def any(self) -> Value:
        """Mark the rows that hold a true cell."""
        return self.double().sum(1) > 0

    def where(self, condition: Value, other: Any) -> Value:
        """Keep the cells at which `condition` holds, and take the rest from `other`."""
        return self.graph.node("Where", condition, self, other)

    def clamp(self, min: Any = None, max: Any = None) -> Value:
        """Limit from below, and then from above."""
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def copysign(self, other: Value) -> Value:
        """Negate this value, which is not negative, where `other` is."""
        return (-self).where(other < 0, self)

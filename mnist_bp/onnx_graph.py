"""Building an ONNX graph, node by node or by tracing NumPy code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mnist_bp.arrays import Array

OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "minimum": "Min",
    "maximum": "Max",
    "rint": "Round",
    "isnan": "IsNaN",
    "where": "Where",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "invert": "Not",
}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | float | Array, **attributes: Any) -> str:
        """A string names an earlier output, and anything else is a constant. Return the name of the node's output."""
        output = f"{operator}{len(self.nodes)}"
        names = [value if isinstance(value, str) else f"{output}.{index}" for index, value in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                dtype = {"i": np.int64, "b": bool}.get(np.asarray(value).dtype.kind, np.float32)
                self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        outputs = [output, f"{output}.indices"] if operator == "TopK" else [output]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return output


@dataclass(eq=False)
class Tracer(NDArrayOperatorsMixin):
    """Stands in for a float32 or boolean array of (samples, width), and adds a node for each operation on it.

    Reductions and sorting are always along a row.
    """

    graph: Graph
    name: str
    width: int

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.width

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **_: Any) -> "Tracer":
        operands: list[Any] = [
            x.name if isinstance(x, Tracer) else x if isinstance(x, bool) else np.float32(x) for x in inputs
        ]
        width = max((np.shape(x) or (1,))[-1] if not isinstance(x, Tracer) else x.width for x in inputs)
        return Tracer(self.graph, self.graph.add_node(OPERATORS[ufunc.__name__], *operands), width)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Tracer":
        if function is np.sort:
            return self._apply("TopK", self.width, np.array([self.width]), largest=0)
        return self.__array_ufunc__(function, "__call__", *args)

    def __getitem__(self, key: tuple[slice, Any]) -> "Tracer":
        return self._apply("Gather", len(key[1]), np.array(key[1]), axis=1)

    def astype(self, _: type) -> "Tracer":
        return self._apply("Cast", self.width, to=TensorProto.FLOAT)

    def min(self, **_: Any) -> "Tracer":
        return self._apply("ReduceMin", 1, axes=[1])

    def max(self, **_: Any) -> "Tracer":
        return self._apply("ReduceMax", 1, axes=[1])

    def sum(self, **_: Any) -> "Tracer":
        return self.astype(np.float32)._apply("ReduceSum", 1, np.array([1]))

    def _apply(self, operator: str, width: int, *constants: Array, **attributes: Any) -> "Tracer":
        return Tracer(self.graph, self.graph.add_node(operator, self.name, *constants, **attributes), width)

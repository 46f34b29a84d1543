"""Describing a network, loss or optimizer as text, and rebuilding it, so that nothing is pickled.

A description reads like the call that made the object: nn.Sequential(layers=[nn.Dense(units=10), Scale(2.0)]).
It is parsed and never executed: only our classes and the caller's custom objects can be called.
"""

import ast
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mnist_bp import nn, optim
from mnist_bp.arrays import is_array
from mnist_bp.errors import UsageError, UserError
from mnist_bp.nn.base import Component

CustomObjects = Mapping[str, Any]

# These names, and the names of the constructors' arguments, are stored in files.
BUILTIN_CLASSES: dict[str, type[Component]] = {
    "nn.AvgPool2d": nn.AvgPool2d,
    "nn.BatchNorm": nn.BatchNorm,
    "nn.Conv2d": nn.Conv2d,
    "nn.CrossEntropy": nn.CrossEntropy,
    "nn.Dense": nn.Dense,
    "nn.Dropout": nn.Dropout,
    "nn.GELU": nn.GELU,
    "nn.GlobalAvgPool2d": nn.GlobalAvgPool2d,
    "nn.LayerNorm": nn.LayerNorm,
    "nn.LeakyReLU": nn.LeakyReLU,
    "nn.MaxPool2d": nn.MaxPool2d,
    "nn.ReLU": nn.ReLU,
    "nn.Residual": nn.Residual,
    "nn.Sequential": nn.Sequential,
    "nn.Sigmoid": nn.Sigmoid,
    "nn.SquaredError": nn.SquaredError,
    "nn.Tanh": nn.Tanh,
    "optim.Adam": optim.Adam,
    "optim.FOOF": optim.FOOF,
    "optim.RMSprop": optim.RMSprop,
    "optim.SGD": optim.SGD,
}
BUILTIN_NAMES: dict[type, str] = {builtin_class: name for name, builtin_class in BUILTIN_CLASSES.items()}


class MissingCustomObjectError(UserError):
    """A description names a class that the caller did not supply."""


def is_custom(component: Component) -> bool:
    return type(component) not in BUILTIN_NAMES


class Describer:
    """It collects the custom objects that its descriptions name, and the arguments that it could not describe."""

    def __init__(self, *components: Component) -> None:
        self.custom_objects: dict[str, Any] = {}
        self.errors: list[str] = []
        self._references: dict[int, str] = {}  # a name for each component that appears more than once
        self._visited: set[int] = set()
        for component in components:  # the first pass finds those
            self.describe_value(component)
        self._visited = set()
        self.descriptions = [self.describe_value(component) for component in components]

    def describe_value(self, value: Any, owner: str = "") -> str:
        if isinstance(value, Component):
            if id(value) in self._visited:
                return self._references.setdefault(id(value), f"_{len(self._references)}")
            self._visited.add(id(value))
            reference, call = self._references.get(id(value)), self._describe_call(value)
            return f"({reference} := {call})" if reference else call
        if isinstance(value, np.ndarray | np.generic):
            return f"np.{value.dtype.type.__name__}({self.describe_value(value.tolist(), owner)})"
        if type(value) is float and not math.isfinite(value):
            return f"np.float64('{value}')"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if type(value) in (list, tuple):
            items = ", ".join(self.describe_value(item, owner) for item in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            pairs = (": ".join(self.describe_value(item, owner) for item in pair) for pair in value.items())
            return f"{{{', '.join(pairs)}}}"
        if callable(value) and getattr(value, "__name__", "").isidentifier():
            return self._register_name(value)
        self.errors.append(
            f"{owner} cannot be saved: its constructor was given a {getattr(value, '__name__', type(value).__name__)}. "
            "Pass only numbers, strings, arrays, layers, named functions, and lists, tuples or dicts of those."
        )
        return "..."

    def _describe_call(self, component: Component) -> str:
        name, (args, kwargs) = self._register_name(type(component)), component.constructor_arguments
        if not is_custom(component):
            _, *keys = inspect.signature(type(component).__init__).parameters
            args, kwargs = (), {key: getattr(component, key) for key in keys}
        arguments = [self.describe_value(value, name) for value in args]
        arguments += [f"{key}={self.describe_value(value, name)}" for key, value in kwargs.items()]
        return f"{name}({', '.join(arguments)})"

    def _register_name(self, target: Any) -> str:
        name: str = target.__name__
        if isinstance(target, type) and (target in BUILTIN_NAMES or issubclass(target, np.generic)):
            return BUILTIN_NAMES.get(target, f"np.{name}")
        if self.custom_objects.setdefault(name, target) is not target:
            self.errors.append(f"Two different custom objects are named {name}, so they cannot be saved. Rename one.")
        return name


def describe_for_saving(component: Component) -> str:
    describer = Describer(component)
    if describer.errors:
        raise UsageError(describer.errors[0])
    return describer.descriptions[0]


def rebuild_component(description: str, expected_class: type, custom_objects: CustomObjects) -> Any:
    """A malformed description raises ValueError, KeyError or TypeError."""
    tree = _parse_description(description)
    modules = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and id(node) not in modules}
    references = {node.target.id for node in ast.walk(tree) if isinstance(node, ast.NamedExpr)}
    if missing := sorted(names - references - custom_objects.keys()):
        entries = ", ".join(f'"{name}": {name}' for name in missing)
        raise MissingCustomObjectError(
            f"This model uses code that is not part of mnist-bp: {', '.join(missing)}. Open it from Python, passing "
            f"custom_objects={{{entries}}} to mnist_bp.load or mnist_bp.train."
        )
    component = _evaluate_node(tree, dict(custom_objects))
    if not isinstance(component, expected_class):
        raise ValueError(f"{type(component).__name__} is not a subclass of {expected_class.__name__}")
    return component


def _parse_description(description: str) -> ast.expr:
    try:
        return ast.parse(description, mode="eval").body
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"the description {description[:40]!r} is malformed") from error


def _evaluate_node(node: ast.expr | None, custom_objects: dict[str, Any]) -> Any:
    def evaluate_all(nodes: list[Any]) -> list[Any]:
        return [_evaluate_node(item, custom_objects) for item in nodes]

    match node:
        case ast.Name(name):
            return custom_objects[name]
        case ast.NamedExpr(ast.Name(name), value):
            return custom_objects.setdefault(name, _evaluate_node(value, custom_objects))
        case ast.Attribute(ast.Name("np"), name):
            return np.dtype(name).type
        case ast.Attribute(ast.Name(module), name):
            return BUILTIN_CLASSES[f"{module}.{name}"]
        case ast.Call(function, args, keywords):
            constructor = _evaluate_node(function, custom_objects)
            if not (isinstance(constructor, type) and issubclass(constructor, Component | np.generic)):
                raise UserError(f"{ast.unparse(function)} must be a subclass of Layer, Loss or Optimizer.")
            values = evaluate_all(args)
            return constructor(*values, **{str(key.arg): _evaluate_node(key.value, custom_objects) for key in keywords})
        case ast.List(items):
            return evaluate_all(items)
        case ast.Tuple(items):
            return tuple(evaluate_all(items))
        case ast.Dict(keys, items):
            return dict(zip(evaluate_all(keys), evaluate_all(items), strict=True))
    return ast.literal_eval(node or "")


def get_custom_attributes(components: Sequence[Component]) -> list[dict[str, Any]]:
    """For each custom component, return what its description omits: its plain attributes, and its arrays' names."""
    records = []
    for component in filter(is_custom, components):
        plain_types: tuple[type, ...] = (type(None), bool, int, float, str, list, tuple, dict)
        plain_types += () if isinstance(component, nn.Layer) else (np.ndarray,)  # a layer's arrays are buffers
        attributes = [(name, value) for name, *_, value in component.iterate_attributes()]
        others = {
            name for name, value in attributes if not (type(value) in plain_types or isinstance(value, np.generic))
        }
        names = dict.fromkeys(name for name, _ in attributes if name not in others)
        values = {name: Describer().describe_value(vars(component)[name]) for name in names}
        records.append({"class": type(component).__name__, "values": values, "arrays": _list_arrays(component)})
    return records


def set_custom_attributes(components: Sequence[Component], records: list[Any]) -> None:
    for component, record in zip(filter(is_custom, components), records, strict=False):
        values = record["values"]
        vars(component).update({name: _evaluate_node(_parse_description(values[name]), {}) for name in values})
        if (arrays := _list_arrays(component)) != record["arrays"]:
            raise UserError(
                f"{type(component).__name__} has changed since it was saved. It had the arrays {record['arrays']}, "
                f"and now has {arrays}."
            )


def _list_arrays(component: Component) -> list[str]:
    attributes = [(name, value) for name, *_, value in component.iterate_attributes()]
    return [f"{name} {value.shape}" for name, value in attributes if is_array(value) or isinstance(value, nn.Parameter)]

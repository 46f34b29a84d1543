"""A model as an ONNX graph, in which images are (batch_size, channels, height, width)."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, checker, helper

from mnist_bp import __version__, nn
from mnist_bp.arrays import Shape
from mnist_bp.data.image_layout import unflatten_images
from mnist_bp.data.pixels import convert_pixels
from mnist_bp.data.schema import InputSchema
from mnist_bp.errors import UserError
from mnist_bp.model import Model
from mnist_bp.onnx_graph import Graph, Tracer
from mnist_bp.utils.text import format_list

OPERATOR_SET = 13  # old enough for any runtime in use
IR_VERSION = 7  # the file format that came with it
PRODUCER = "mnist-bp"


def _convert_layer(graph: Graph, layer: nn.Layer, x: str, input_shape: Shape) -> str:
    # By exact class, since a user's subclass may compute something else.
    if type(layer) not in CONVERTERS:
        raise UserError(f"{type(layer).__name__} is a custom layer, which cannot be exported to ONNX.")
    return CONVERTERS[type(layer)](graph, layer, x, input_shape)


def describe_input(schema: InputSchema) -> str:
    size = f"float32 of shape (batch, {math.prod(schema.shape)})"
    if schema.image_shape:
        order = (
            "column, row"
            if schema.is_transposed
            else "channel, row, column"
            if schema.is_channels_first
            else "row, column" + ", channel" * schema.is_color
        )
        return f"{size}: each image's values as `predict` takes them, flattened in the order {order}"
    missing = "" if schema.is_legacy else ", and NaN for a missing value"
    if coarse := [repr(schema.columns[index]) for index, encoding in schema.encodings.items() if encoding.offset]:
        missing += f". float32 rounds {format_list(coarse)} coarsely, so the scores differ from those of `predict`"
    if schema.shape == schema.raw_shape:
        return f"{size}: the input columns in order{missing}"
    return (
        f"{size}, since the graph cannot read text: a category is one-hot, and a date is its days since 2000-01-01 "
        f"with their sines and cosines{missing}. The `features` metadata lists them: "
        f"{format_list(schema.list_feature_names(), 12)}"
    )


def _trace_preprocessing(x: Any, schema: InputSchema) -> str:
    """`x` is a Tracer for the user's values. Return the name of what the network takes."""
    if schema.image_shape:
        indices = unflatten_images(np.arange(x.width)[None], schema)[0]
        if schema.is_transposed or schema.is_channels_first:
            x = x[:, (indices.T if schema.is_transposed else indices).ravel()]
        x = convert_pixels(x, schema)[0] / 255
    elif schema.fill_values:
        x = np.where(np.isnan(x), schema.fill_values, x - schema.get_feature_offsets())
    return str(x.name)


def convert_to_onnx(model: Model) -> ModelProto:
    graph, schema, input_shape = Graph(), model.data_info.schema, model.network.shapes[0]
    x = _trace_preprocessing(Tracer(graph, "pixels", math.prod(schema.shape)), schema)
    if model.scaling is not None:
        mean, deviation = model.scaling[..., 0]
        x = graph.add_node("Div", graph.add_node("Sub", x, mean), deviation)
    if model.network.layers[0].is_dense:
        input_shape = (math.prod(input_shape),)
    elif len(input_shape) == 3:
        x = graph.add_node("Transpose", graph.add_node("Reshape", x, np.array([-1, *input_shape])), perm=[0, 3, 1, 2])
    logits = _convert_sequential(graph, model.network, x, input_shape)
    if model.logit_offsets is not None:
        logits = graph.add_node("Add", logits, model.logit_offsets)
    if model.logit_scale != 1:
        logits = graph.add_node("Mul", logits, model.logit_scale)
    is_sigmoid = model.inverse_temperature is None and isinstance(model.loss, nn.SquaredError)
    graph.nodes.append(helper.make_node("Sigmoid" if is_sigmoid else "Softmax", [logits], ["scores"]))

    classes = model.data_info.classes
    inputs = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", math.prod(input_shape)])
    outputs = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", len(classes)])
    exported = helper.make_model(
        helper.make_graph(graph.nodes, PRODUCER, [inputs], [outputs], graph.constants),
        opset_imports=[helper.make_opsetid("", OPERATOR_SET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
        producer_version=__version__,
    )
    columns = (
        {"columns": json.dumps(schema.columns), "features": json.dumps(schema.list_feature_names())}
        if schema.columns
        else {}
    )
    helper.set_model_props(exported, {"classes": json.dumps(classes), "input": describe_input(schema), **columns})
    checker.check_model(exported)
    return exported


def _convert_sequential(graph: Graph, network: nn.Sequential, x: str, input_shape: Shape) -> str:
    for layer, shape in zip(network.layers, [input_shape, *network.shapes[1:]], strict=False):
        x = _convert_layer(graph, layer, x, shape)
    return x


def _convert_dense(graph: Graph, layer: nn.Dense, x: str, input_shape: Shape) -> str:
    if len(input_shape) == 3:
        x = graph.add_node("Flatten", graph.add_node("Transpose", x, perm=[0, 2, 3, 1]))
    return graph.add_node("Gemm", x, layer.weights.value[:-1], layer.weights.value[-1])


def _convert_convolution(graph: Graph, layer: nn.Conv2d, x: str, input_shape: Shape) -> str:
    weights, (before, after) = layer.weights, layer.margins
    filters = weights.value[:-1].reshape(*weights.kernel_shape, -1).transpose(3, 2, 0, 1)
    pads = [before, before, after, after]
    return graph.add_node("Conv", x, filters, weights.value[-1], strides=[layer.stride] * 2, pads=pads)


def _convert_batch_norm(graph: Graph, layer: nn.BatchNorm, x: str, input_shape: Shape) -> str:
    arrays = layer.gain.value, layer.bias.value, layer.running_mean, layer.running_variance
    return graph.add_node("BatchNormalization", x, *(values.ravel() for values in arrays), epsilon=layer.epsilon)


def _convert_layer_norm(graph: Graph, layer: nn.LayerNorm, x: str, input_shape: Shape) -> str:
    axes = list(range(1, len(input_shape) + 1))
    gain, bias = (np.moveaxis(parameter.value[..., 0], -1, 0) for parameter in (layer.gain, layer.bias))
    centered = graph.add_node("Sub", x, graph.add_node("ReduceMean", x, axes=axes))
    variance = graph.add_node("ReduceMean", graph.add_node("Mul", centered, centered), axes=axes)
    normalized = graph.add_node("Div", centered, graph.add_node("Sqrt", graph.add_node("Add", variance, layer.epsilon)))
    return graph.add_node("Add", graph.add_node("Mul", normalized, gain), bias)


def _convert_gelu(graph: Graph, layer: nn.GELU, x: str, input_shape: Shape) -> str:
    factor = graph.add_node("Add", graph.add_node("Mul", graph.add_node("Mul", x, x), layer.CUBIC), layer.LINEAR)
    tanh = graph.add_node("Tanh", graph.add_node("Mul", x, factor))
    return graph.add_node("Mul", x, graph.add_node("Add", graph.add_node("Mul", tanh, 0.5), 0.5))


def _convert_pooling(graph: Graph, layer: nn.MaxPool2d | nn.AvgPool2d, x: str, input_shape: Shape) -> str:
    operator = "MaxPool" if type(layer) is nn.MaxPool2d else "AveragePool"
    return graph.add_node(operator, x, kernel_shape=[layer.size] * 2, strides=[layer.size] * 2)


CONVERTERS: dict[type, Callable[[Graph, Any, str, Shape], str]] = {
    nn.Sequential: _convert_sequential,
    nn.Residual: lambda graph, layer, x, shape: graph.add_node("Add", x, _convert_sequential(graph, layer, x, shape)),
    nn.Dense: _convert_dense,
    nn.Conv2d: _convert_convolution,
    nn.MaxPool2d: _convert_pooling,
    nn.AvgPool2d: _convert_pooling,
    nn.GlobalAvgPool2d: lambda graph, layer, x, shape: graph.add_node("ReduceMean", x, axes=[2, 3], keepdims=0),
    nn.BatchNorm: _convert_batch_norm,
    nn.LayerNorm: _convert_layer_norm,
    nn.Dropout: lambda graph, layer, x, shape: x,
    nn.Sigmoid: lambda graph, layer, x, shape: graph.add_node("Sigmoid", x),
    nn.Tanh: lambda graph, layer, x, shape: graph.add_node("Tanh", x),
    nn.ReLU: lambda graph, layer, x, shape: graph.add_node("Relu", x),
    nn.LeakyReLU: lambda graph, layer, x, shape: graph.add_node("LeakyRelu", x, alpha=layer.negative_slope),
    nn.GELU: _convert_gelu,
}

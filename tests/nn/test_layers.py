"""One suite for every layer, and then comparisons with formulas and scalar loops."""

import math
from copy import deepcopy
from itertools import product

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn, optim
from mnist_bp.components import BUILTIN_CLASSES, describe_for_saving, rebuild_component
from mnist_bp.nn.activations import ACTIVATIONS
from mnist_bp.nn.losses import LOSSES
from mnist_bp.nn.reference import ReferenceNetwork
from mnist_bp.nn.spec import format_spec
from tests.nn.networks import LAYER_CASES, assert_all_close, create_network, create_step, run_steps

FORMULAS = {
    "sigmoid": lambda z: 1 / (1 + math.exp(-z)),
    "tanh": math.tanh,
    "relu": lambda z: max(z, 0),
    "leaky-relu": lambda z: z if z > 0 else z / 100,
    "gelu": lambda z: z / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
}


def run_pass(layer, x, grad_output=None, training=True):
    context = nn.Context(training)
    y, cache = layer.forward(x, context)
    grad_input = layer.backward(np.ones_like(y) if grad_output is None else grad_output, cache, context)
    return y, grad_input, [context.gradients[parameter] for parameter in layer.list_parameters()]


def test_the_cases_cover_every_public_layer():
    covered = {type(layer) for case in LAYER_CASES for layer in create_network(*case).list_layers()}
    public = {getattr(nn, name) for name in nn.__all__} - {nn.Layer}
    assert covered == {each for each in public if isinstance(each, type) and issubclass(each, nn.Layer)}
    assert covered <= set(BUILTIN_CLASSES.values())


@pytest.mark.parametrize(("spec", "shape"), LAYER_CASES)
class TestEveryLayer:
    @pytest.fixture
    def network(self, spec, shape):
        return create_network(spec, shape)

    @pytest.fixture
    def x(self, shape):
        return np.random.default_rng(0).normal(size=(*shape, 3))

    def test_passes_the_interface_and_gradient_checks(self, network, shape):
        report = mnist_bp.gradcheck(network, shape, every_entry=True)
        assert report and report.verified_count >= 10, report

    def test_writes_to_nothing_that_it_is_given(self, network, x):
        grad_output = np.ones((*network.shapes[-1], 3))
        for values in (x, grad_output, *network.get_arrays()):
            values.flags.writeable = False
        y, grad_input, _ = run_pass(network.layers[0], x, grad_output)
        assert (y.shape, grad_input.shape) == (grad_output.shape, x.shape)

    def test_is_unaffected_by_neighbors_that_overwrite_free_buffers(self, network, x):
        layers = [nn.Dropout(0), nn.Tanh(), *network.layers, nn.Tanh(), nn.Dropout(0)]
        actual, reference = run_pass(nn.Sequential(layers), x), deepcopy(layers)
        for layer in nn.Sequential(reference).list_layers():
            layer.returns_new_arrays = False
        expected = run_pass(nn.Sequential(reference), x)
        assert_all_close([*actual[:2], *actual[2]], [*expected[:2], *expected[2]], 0)

    def test_keeps_float32(self, network, x):
        network.set_dtype(np.float32)
        y, grad_input, gradients = run_pass(network, np.float32(x))
        assert {values.dtype for values in (y, grad_input, *gradients)} == {np.dtype(np.float32)}

    def test_output_outside_training_does_not_depend_on_the_batch(self, network, x):
        alone = [network.forward(x[..., [index]], nn.Context(rng=index))[0] for index in range(3)]
        assert_all_close([np.concatenate(alone, axis=-1)], [network.forward(x, nn.Context())[0]])

    def test_is_rebuilt_from_its_description(self, network, spec):
        assert format_spec(rebuild_component(describe_for_saving(network), nn.Sequential, {}).layers) == spec


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_slope_follow_the_formula(name):
    f, points = FORMULAS[name], [-3, -0.4, 0.01, 2]
    y, slopes, _ = run_pass(ACTIVATIONS[name](), np.array([points]))
    assert y[0] == pytest.approx([f(z) for z in points])
    assert slopes[0] == pytest.approx([(f(z + 1e-6) - f(z - 1e-6)) / 2e-6 for z in points], abs=1e-8)
    assert slopes.max() == pytest.approx(ACTIVATIONS[name].max_slope, rel=0.1)


def test_losses_follow_their_formulas():
    z, t, mse, entropy = np.log([[1.0], [3.0]]), np.array([[0.25], [0.5]]), nn.SquaredError(), nn.CrossEntropy()
    assert mse.forward(z, t) == pytest.approx(((0.5 - 0.25) ** 2 + (0.75 - 0.5) ** 2) / 2)
    assert mse.backward(z, t).ravel() == pytest.approx([0.25 * 0.5 * 0.5, 0.25 * 0.75 * 0.25])
    assert entropy.compute_outputs(z).ravel() == pytest.approx([0.25, 0.75])
    assert entropy.forward(z, t) == pytest.approx(-0.25 * math.log(0.25) - 0.5 * math.log(0.75))
    assert entropy.forward(np.array([[0.0], [5000]]), np.array([[1], [0]])) == 5000  # it is not clipped
    assert mse.create_targets(np.array([1]), 3).ravel() == pytest.approx([0.1, 0.9, 0.1])
    assert entropy.create_targets(np.array([0]), 4, 0.2).ravel() == pytest.approx([0.85, 0.05, 0.05, 0.05])


@pytest.mark.parametrize(("activation", "loss"), list(product(ACTIVATIONS, LOSSES)))
def test_extreme_inputs_give_finite_float32_without_warnings(activation, loss):
    limit = 1e12 if activation == "gelu" else 1e30  # GELU cubes its input
    z, loss = np.float32([[-limit, -200, 0], [limit, 200, 1e-3]]), LOSSES[loss]()
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        results = [loss.forward(z, np.ones_like(z)), loss.backward(z, np.ones_like(z))]
        results += run_pass(ACTIVATIONS[activation](), z)[:2]
    assert all(values.dtype == np.float32 and np.isfinite(values).all() for values in results)


@pytest.mark.parametrize(("hidden", "activation", "loss"), list(product([(), (5,), (6, 4, 5)], ACTIVATIONS, LOSSES)))
def test_steps_equal_the_node_by_node_reference(hidden, activation, loss):
    spec = ",".join(f"dense{units},{activation}" for units in hidden) or "none"
    step, batch = create_step(spec, optim.SGD(), 1, 20, loss)
    reference = ReferenceNetwork((9, *hidden, 3), activation, loss, with_bias=True)

    def flatten_weights():
        return np.concatenate([weights.T.ravel() for weights in step.network.get_arrays()])

    for link, weight in zip(reference.connections, flatten_weights(), strict=True):
        link.weight = weight
    for inputs, targets in zip(batch.inputs.reshape(9, -1).T, batch.targets.T, strict=True):
        reference.forward(inputs)
        reference.backward(targets)
        reference.update_weights(0.1)
    run_steps(step, batch, [0.1] * 20)
    assert_all_close([flatten_weights()], [[link.weight for link in reference.connections]])


@pytest.mark.parametrize("seed", range(25))
def test_convolution_equals_scalar_loops(seed):
    rng = np.random.default_rng(seed)
    size, stride, channels, filters, batch_size = rng.integers(1, 4, 5)
    x, padding = rng.normal(size=(*size + rng.integers(5, size=2), channels, batch_size)), seed % 3
    network = create_network([nn.Conv2d(filters, size, stride=stride, padding=padding)], x.shape[:3])
    (weights,), grad_output = network.get_arrays(), rng.normal(size=(*network.shapes[-1], batch_size))
    assert grad_output.shape[:2] == tuple(len(range(0, n + 2 * padding - size + 1, stride)) for n in x.shape[:2])

    y, grad_input, gradient = np.zeros_like(grad_output), np.zeros_like(x), np.zeros_like(weights)
    for output in np.ndindex(y.shape):
        row, column, unit, sample = output
        y[output] += weights[-1, unit]
        gradient[-1, unit] += grad_output[output]
        for index, (dy, dx, channel) in enumerate(np.ndindex(size, size, channels)):
            source = row * stride + dy - padding, column * stride + dx - padding, channel, sample
            if 0 <= source[0] < x.shape[0] and 0 <= source[1] < x.shape[1]:
                y[output] += weights[index, unit] * x[source]
                grad_input[source] += weights[index, unit] * grad_output[output]
                gradient[index, unit] += x[source] * grad_output[output]
    *actual, gradients = run_pass(network, x, grad_output)
    assert_all_close([*actual, *gradients], [y, grad_input, gradient])


@pytest.mark.parametrize("seed", range(15))
def test_max_pooling_equals_scalar_loops_and_a_tie_goes_to_the_first(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 4)
    x = rng.integers(3, size=(*size + rng.integers(6, size=2), 2, 3)).astype(float)
    grad_output = rng.normal(size=(len(x) // size, x.shape[1] // size, 2, 3))
    y, grad_input = np.zeros_like(grad_output), np.zeros_like(x)
    for row, column, *rest in np.ndindex(y.shape):
        window = [(row * size + dy, column * size + dx, *rest) for dy, dx in np.ndindex(size, size)]
        maximum = max(window, key=x.__getitem__)
        y[row, column, *rest], grad_input[maximum] = x[maximum], grad_output[row, column, *rest]
    assert_all_close(run_pass(nn.MaxPool2d(size), x, grad_output)[:2], [y, grad_input])


def test_dropout_zeroes_its_rate_in_training_only_and_keeps_the_mean():
    x = np.ones((100, 400))
    y, grad_input, _ = run_pass(nn.Dropout(0.2), x)
    assert set(y.flat) == {0, 1.25} and (y == 0).mean() == pytest.approx(0.2, abs=0.01) and (y == grad_input).all()
    assert (run_pass(nn.Dropout(0.2), x, training=False)[0] == x).all()


def test_each_step_and_shard_has_its_own_dropout_mask():
    step, _ = create_step("none", optim.SGD(), 1, 1)
    draws = [step.create_context(*position).rng.random() for position in [*np.ndindex(3, 2), (0, 0)]]
    assert len(set(draws)) == 6 and draws[0] == draws[-1]


def test_running_statistics_are_the_mean_over_shards():
    step, batch = create_step("bn", optim.SGD(), 12, 1, input_shape=(9,), shard_count=3)
    layer, shards = step.network.layers[0], batch.inputs.reshape(9, 3, 4)
    mean = 0.9 * layer.running_mean[:, 0] + 0.1 * batch.inputs.mean(axis=1)
    variance = 0.9 * layer.running_variance[:, 0] + 0.1 * shards.var(axis=2, ddof=1).mean(axis=1)
    step.run(batch, [0.1], 0)
    assert_all_close([layer.running_mean[:, 0], layer.running_variance[:, 0]], [mean, variance])


def test_batch_normalization_refuses_one_value_for_each_channel():
    with pytest.raises(mnist_bp.UserError, match=r"BatchNorm needs more than one value.*--batch-size"):
        mnist_bp.train("sample", preset="classic", arch="dense9,bn")

"""Small random networks and batches, in float64."""

import numpy as np

from mnist_bp import nn
from mnist_bp.nn.losses import LOSSES
from mnist_bp.nn.spec import build_network, parse_spec
from mnist_bp.training.step import Batch, TrainingStep

# Between them, these use every built-in layer, and every argument that --arch can set.
IMAGE_SPECS = ["conv3k3", "conv2k2s2", "conv3k3same", "conv2k4same", "conv2k3s2same", "conv2k1", "maxpool2", "avgpool2"]
IMAGE_SPECS += ["avgpool3", "gap", "res(conv2k3same,bn,relu)", "res(tanh,res(conv2k1),gelu)"]
ANY_SHAPE_SPECS = ["dense4", "bn", "ln", "dropout0.3", "sigmoid", "tanh", "relu", "leaky-relu", "gelu"]
LAYER_CASES = [(spec, (7, 5, 2)) for spec in IMAGE_SPECS + ANY_SHAPE_SPECS]
LAYER_CASES += [(spec, (6,)) for spec in [*ANY_SHAPE_SPECS, "res(dense6,ln,relu)"]]


def create_network(spec, input_shape, seed=1):
    """Every parameter is random, including biases and gains, and so are the running statistics."""
    network, rng = nn.Sequential(parse_spec(spec) if isinstance(spec, str) else spec), np.random.default_rng(seed)
    build_network(network, input_shape, rng)
    count, arrays = len(network.list_parameters()), network.get_arrays()
    network.set_arrays([rng.uniform(-0.5, 0.5, a.shape) + (index >= count) for index, a in enumerate(arrays)])
    return network


def create_step(spec, optimizer, batch_size, step_count, loss="cross-entropy", input_shape=(3, 3, 1), **fields):
    """Return a plain step for `spec` and an output layer of 3 classes, and the samples for `step_count` steps."""
    network, loss = create_network([*parse_spec(spec), nn.Dense(3)], input_shape), LOSSES[loss]()
    rng, sample_count = np.random.default_rng(2), batch_size * step_count
    x = rng.random((*input_shape, sample_count))
    x.reshape(-1, sample_count)[[1, 7]] = 0
    states = {parameter: optimizer.create_state(parameter) for parameter in network.list_parameters()}
    targets = loss.create_targets(rng.integers(3, size=sample_count), 3, dtype=float)
    return TrainingStep(network, loss, optimizer, states, batch_size, **fields), Batch(x, targets)


def run_steps(step, batch, learning_rates):
    """Return the network's arrays, and then the logits that the samples gave."""
    size, count = step.batch_size, step.max_steps_per_call
    logits = [
        step.run(batch[start * size : (start + count) * size], learning_rates[start : start + count], start)
        for start in range(0, len(learning_rates), count)
    ]
    return [*step.network.get_arrays(), np.hstack(logits)]


def assert_all_close(actual_arrays, expected_arrays, tolerance=1e-11):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

"""Three steps of each optimizer, computed here from its published equations."""

import numpy as np
import pytest

from mnist_bp import nn
from mnist_bp.optim.optimizers import FOOF, OPTIMIZERS, SGD, Adam, RMSprop

RNG = np.random.default_rng(0)
START, GRADIENTS, LEARNING_RATES = RNG.normal(size=(4, 2)), RNG.normal(size=(3, 4, 2)), (0.1, 0.3, 0.2)
INPUTS = RNG.normal(size=(4, 4)) @ RNG.normal(size=(4, 50))
MOMENTUM, DECAY = 0.8, 0.05


def iterate_sgd():
    w, v = START, 0
    for g, learning_rate in zip(GRADIENTS, LEARNING_RATES, strict=True):
        v = MOMENTUM * v + learning_rate * (g + DECAY * w)
        yield (w := w - v)


def iterate_rmsprop():
    w, s, v = START, 0, 0
    for g, learning_rate in zip(GRADIENTS, LEARNING_RATES, strict=True):
        s = 0.99 * s + 0.01 * g**2
        v = MOMENTUM * v + learning_rate * g / (s**0.5 + 1e-8)
        yield (w := w - learning_rate * DECAY * w - v)


def iterate_adam():
    w, m, v = START, 0, 0
    for t, (g, learning_rate) in enumerate(zip(GRADIENTS, LEARNING_RATES, strict=True), 1):
        m, v = MOMENTUM * m + (1 - MOMENTUM) * g, 0.999 * v + 0.001 * g**2
        yield (
            w := w
            - learning_rate * DECAY * w
            - learning_rate * (m / (1 - MOMENTUM**t)) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8)
        )


def iterate_foof(clip, is_observed=True):
    w, v, covariance = START, 0, INPUTS @ INPUTS.T / 50
    for g, learning_rate in zip(GRADIENTS, LEARNING_RATES, strict=True):
        d = np.linalg.solve(covariance + 0.3 * covariance.trace() / 4 * np.eye(4), g) if is_observed else g
        v = MOMENTUM * v + learning_rate * d * min(1, (clip or np.inf) / (d * g).sum() ** 0.5)
        yield (w := w - learning_rate * DECAY * w - v)


SETTINGS = {"momentum": MOMENTUM, "weight_decay": DECAY}
CASES = [
    (SGD(**SETTINGS), iterate_sgd()),
    (RMSprop(**SETTINGS), iterate_rmsprop()),
    (Adam(**SETTINGS), iterate_adam()),
    *((FOOF(**SETTINGS, damping=0.3, clip=clip), iterate_foof(clip)) for clip in (0, 0.5, 100)),
]


def create_weights(value):
    weights = nn.Weights((len(value) - 1,), value.shape[1], np.random.default_rng(0))
    weights.value = value.copy()
    return weights


def assert_steps_match(optimizer, parameter, state, expected_values):
    for step, expected in zip(range(3), expected_values, strict=True):
        optimizer.update_parameter(parameter, GRADIENTS[step].copy(), state, LEARNING_RATES[step], step)
        np.testing.assert_allclose(parameter.value, expected, atol=1e-10)


@pytest.mark.parametrize(("optimizer", "expected_values"), CASES)
def test_three_steps(optimizer, expected_values):
    state = optimizer.create_state(weights := create_weights(START))
    optimizer.observe_inputs(INPUTS, state)
    assert_steps_match(optimizer, weights, state, expected_values)


def test_the_cases_cover_every_optimizer():
    assert {type(optimizer) for optimizer, _ in CASES} == set(OPTIMIZERS.values())


@pytest.mark.parametrize("create_parameter", [create_weights, nn.Parameter])
def test_foof_is_momentum_sgd_without_observed_inputs(create_parameter):
    optimizer, parameter = FOOF(**SETTINGS, clip=0.5), create_parameter(START.copy())
    assert_steps_match(optimizer, parameter, optimizer.create_state(parameter), iterate_foof(0.5, is_observed=False))


def test_foof_on_a_wide_layer_is_close_to_the_exact_inverse():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, 20)) @ rng.standard_normal((20, 1000)) + 0.1 * rng.standard_normal((300, 1000))
    gradient, weights, covariance = rng.standard_normal((300, 4)), create_weights(np.zeros((300, 4))), x @ x.T / 1000
    optimizer = FOOF(damping=0.5, clip=0)
    state = optimizer.create_state(weights)
    optimizer.observe_inputs(x, state)
    optimizer.update_parameter(weights, gradient.copy(), state, 1, 0)
    exact = np.linalg.solve(covariance + 0.5 * covariance.diagonal().mean() * np.eye(300), gradient)
    np.testing.assert_allclose(-weights.value, exact, atol=1e-3)

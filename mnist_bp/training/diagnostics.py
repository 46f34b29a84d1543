"""Why a network is not learning, as far as its activations and gradients show."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.metrics import compare_with_baseline
from mnist_bp.nn import Context
from mnist_bp.nn.activations import Activation
from mnist_bp.nn.tracing import trace_layer_inputs
from mnist_bp.training.factory import ComponentFactory, UserObjects
from mnist_bp.training.measurement import TRAINING_ERROR_SAMPLES, measure_gradient_norms
from mnist_bp.training.splits import Splits
from mnist_bp.training.state import TrainingState
from mnist_bp.training.step import Batch

MIN_STEPS = 200
BASELINE_FRACTION = 0.8  # of the error of always predicting the majority class
SAMPLE_COUNT = 128
FLAT_SLOPE = 0.05  # as a fraction of the maximum slope
MAX_FLAT_FRACTION = 0.8
VANISHING_RATIO = 0.02  # of the first layer's gradient norm to the largest
MAX_RATE_RATIO = 3  # between the learning rate and its default


def list_verdicts(state: TrainingState) -> list[str]:
    """Return what the reader of a finished run's error needs to know."""
    record, metrics = state.data_info.split, state.result_metrics
    if not record or not metrics:
        return []
    error = next(e for e in (state.test_error, metrics.validation_error, metrics.training_error, 1) if e is not None)
    count = record.scored_count
    if state.cross_validation_error is not None and state.test_error is None:
        error, count = state.cross_validation_error, sum(record.class_counts)
    verdicts = [compare_with_baseline(error, record.baseline_error, count)]
    if state.class_offsets is not None:
        verdicts.append(
            "Rare classes are weighted up, which trades error rate for their recall. `evaluate` gives the balanced "
            "accuracy, and --class-weight none minimizes the error rate."
        )
    return list(filter(None, verdicts))


def is_not_learning(state: TrainingState, splits: Splits) -> bool:
    """Whether, after enough steps, the training error is still near the majority-class baseline."""
    metrics = state.result_metrics
    if not metrics or metrics.training_error is None or state.step < min(MIN_STEPS, state.total_steps / 3):
        return False
    counts = np.bincount(splits.class_indices[splits.train_indices[:TRAINING_ERROR_SAMPLES]])
    return bool(metrics.training_error > BASELINE_FRACTION * (1 - counts.max() / counts.sum()) > 0.1)


@np.errstate(all="ignore")
def diagnose_failure(state: TrainingState, splits: Splits) -> str:
    state = state.copy_to_host()
    config, network = state.config, state.network
    assert config.lr is not None
    batch = state.create_batch(splits.get_samples(splits.train_indices[:SAMPLE_COUNT]))
    logits, _ = network.forward(batch.inputs, Context())
    objects = UserObjects({"arch": network, "loss": state.loss, "optimizer": state.optimizer})
    default_rate = ComponentFactory(config, objects, state.data_info).get_default_learning_rate()
    is_high, is_low = config.lr > MAX_RATE_RATIO * default_rate, config.lr < default_rate / MAX_RATE_RATIO
    lower_rate = f"Try --lr {min(default_rate, config.lr / 5):.2g}."

    hidden_weights = [weights.value for weights in network.list_weights()[:-1]]
    if hidden_weights and all((weights == weights[:, :1]).all() for weights in hidden_weights):
        return "All the units of a layer have the same weights, so they stay symmetric. Try --init he."
    if (
        config.weight_decay is not None
        and getattr(state.optimizer, "weight_decay", 0) > 0.02
        and np.abs(logits - logits[:, :1]).max() < 0.1
    ):
        return "The weight decay shrinks the weights faster than they can learn. Try --weight-decay 0.0005."
    advice = (
        "The initial weights are too large. Try --init xavier."
        if config.init == "normal" and not is_high
        else f"The learning rate is too high. {lower_rate}"
    )
    calls = [(layer, z) for layer, z in trace_layer_inputs(network, batch.inputs) if isinstance(layer, Activation)]
    for index, (activation, z) in enumerate(calls):
        if problem := _describe_flat_units(activation, z):
            return f"In layer {index}, {problem}, so no gradient passes. {advice}"
    is_wrong = np.abs(state.loss.compute_outputs(logits) - batch.targets) > 0.6
    if is_wrong.any() and np.abs(state.loss.backward(logits, batch.targets))[is_wrong].mean() < FLAT_SLOPE / 2:
        return f"The outputs are saturated: near 0 or 1, where their slope is flat. {advice}"

    norms = measure_gradient_norms(state, batch)
    if is_high:
        return f"The learning rate is too high: each step overshoots. {lower_rate}"
    if is_low:
        return f"The learning rate is too low: the weights hardly move. Try --lr {default_rate:.2g}."
    if len(norms) > 2 and norms[0] < VANISHING_RATIO * max(norms):
        return (
            f"The gradients vanish: the first layer's norm is {norms[0]:.1g}, against {max(norms):.1g} in a later "
            "layer. Try fewer layers, or --activation relu --init he."
        )
    if _does_step_raise_loss(state, batch):
        overshoot = f"The learning rate is too high: a step raises the loss. {lower_rate}"
        return advice if config.init == "normal" else overshoot
    return (
        "Its activations and gradients look normal. It may need more epochs or more hidden units, or the labels may "
        "not match the inputs."
    )


def _describe_flat_units(activation: Activation, z: Array) -> str | None:
    is_flat = activation.compute_slopes(z) < FLAT_SLOPE * activation.max_slope
    if activation.is_bounded:
        fraction, problem = float(is_flat.mean()), "saturated: their slope is flat"
    else:  # a rectifier is flat on one side by design
        fraction = float(np.moveaxis(is_flat, -2, 0).reshape(z.shape[-2], -1).all(axis=1).mean())
        problem = "dead: they are never active"
    return f"{fraction:.0%} of the units are {problem}" if fraction > MAX_FLAT_FRACTION else None


def _does_step_raise_loss(state: TrainingState, batch: Batch) -> bool:
    network, optimizer, optimizer_state = deepcopy((state.network, state.optimizer, state.optimizer_state))
    trial = replace(state, network=network, optimizer=optimizer, optimizer_state=optimizer_state, shard_count=1)
    all_logits = [trial.create_step().run(batch, [state.config.lr or 0], state.step) for _ in range(2)]
    before, after = (state.loss.forward(logits, batch.targets).mean() for logits in all_logits)
    return not after <= before  # NaN counts too

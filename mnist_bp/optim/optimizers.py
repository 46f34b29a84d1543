"""Optimizers: frozen settings, named state arrays for each parameter, and updates made in place."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.data.preprocessing import find_principal_subspace
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Component, Parameter, Weights

OptimizerState = dict[str, Array]


class Optimizer(Component):
    is_elementwise = False  # whether each element's update depends only on its own gradient and state

    def __post_init__(self) -> None:
        for name in ("momentum", "square_momentum"):
            if not 0 <= (value := getattr(self, name, 0)) < 1:
                raise UsageError(f"{type(self).__name__}: {name} must be at least 0 and less than 1, not {value!r}.")

    def create_state(self, parameter: Parameter) -> OptimizerState:
        """Return the arrays that are kept between steps for `parameter`. Checkpoints store them."""
        return {}

    @abstractmethod
    def update_parameter(
        self, parameter: Parameter, gradient: Array, state: OptimizerState, learning_rate: float, step: int
    ) -> None:
        """Update parameter.value. `gradient` may be overwritten, and `step` counts from 0."""

    def get_default_learning_rate(self, batch_size: int, sgd_learning_rate: float) -> float:
        """Return a constant learning rate for --lr auto, given the one that suits plain SGD on this network."""
        return sgd_learning_rate

    def needs_inputs(self, step: int) -> bool:
        """Whether `observe_inputs` should be called before this step."""
        return False

    def observe_inputs(self, inputs: Array, state: OptimizerState) -> None:
        """Receive a sample of the (fan_in + 1)-long columns that one Weights multiplies."""

    @property
    def l2_penalty(self) -> float:
        """The λ of a term ½ λ Σ W² in the loss. It is 0 where weight decay is decoupled."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """v ← μ v + η (g + λ W);  W ← W − v"""

    is_elementwise = True
    momentum: float = 0.0  # μ
    weight_decay: float = 0.0  # λ

    def create_state(self, parameter: Parameter) -> OptimizerState:
        return {"velocity": np.zeros_like(parameter.value)} if self.momentum else {}

    def update_parameter(
        self, parameter: Parameter, gradient: Array, state: OptimizerState, learning_rate: float, step: int
    ) -> None:
        if self.weight_decay:
            gradient += self.weight_decay * parameter.value
        gradient *= learning_rate
        if self.momentum:
            velocity = state["velocity"]
            velocity *= self.momentum
            velocity += gradient
            gradient = velocity
        parameter.value -= gradient

    def get_default_learning_rate(self, batch_size: int, sgd_learning_rate: float) -> float:
        return sgd_learning_rate * (1 - self.momentum)

    @property
    def l2_penalty(self) -> float:
        return self.weight_decay


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    """s ← ρ s + (1 − ρ) g²;  v ← μ v + η g / (√s + ε);  W ← (1 − η λ) W − v

    Each element's gradient is divided by its own recent magnitude. Tieleman and Hinton 2012.
    """

    is_elementwise = True
    momentum: float = 0.0  # μ
    weight_decay: float = 0.0  # λ
    square_momentum: float = 0.99  # ρ
    epsilon: float = 1e-8

    def create_state(self, parameter: Parameter) -> OptimizerState:
        return {"square": np.zeros_like(parameter.value), "velocity": np.zeros_like(parameter.value)}

    def update_parameter(
        self, parameter: Parameter, gradient: Array, state: OptimizerState, learning_rate: float, step: int
    ) -> None:
        square, velocity = state["square"], state["velocity"]
        square *= self.square_momentum
        square += (1 - self.square_momentum) * np.square(gradient)
        velocity *= self.momentum
        velocity += learning_rate * gradient / (np.sqrt(square) + self.epsilon)
        parameter.value *= 1 - learning_rate * self.weight_decay
        parameter.value -= velocity

    def get_default_learning_rate(self, batch_size: int, sgd_learning_rate: float) -> float:
        return float(min(0.0001 * batch_size**0.5, 0.002) * (1 - self.momentum))


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """W ← (1 − η λ) W − η m̂ / (√v̂ + ε), where m̂ and v̂ are bias-corrected moving averages of g and g².

    Kingma and Ba's Adam with decoupled weight decay, known as AdamW.
    """

    is_elementwise = True
    momentum: float = 0.9  # β₁
    weight_decay: float = 0.0  # λ
    square_momentum: float = 0.999  # β₂
    epsilon: float = 1e-8

    def create_state(self, parameter: Parameter) -> OptimizerState:
        return {"mean": np.zeros_like(parameter.value), "square": np.zeros_like(parameter.value)}

    def update_parameter(
        self, parameter: Parameter, gradient: Array, state: OptimizerState, learning_rate: float, step: int
    ) -> None:
        # The state holds decayed sums. Dividing by the sum of the decay factors is the bias correction.
        mean, square = state["mean"], state["square"]
        mean_correction = (1 - self.momentum ** (step + 1)) / (1 - self.momentum)
        root_correction = ((1 - self.square_momentum ** (step + 1)) / (1 - self.square_momentum)) ** 0.5
        mean *= self.momentum
        mean += gradient
        square *= self.square_momentum
        square += np.square(gradient, gradient)
        update = np.sqrt(square, gradient)
        update += self.epsilon * root_correction
        np.divide(mean, update, update)
        update *= learning_rate * root_correction / mean_correction
        if self.weight_decay:
            parameter.value *= 1 - learning_rate * self.weight_decay
        parameter.value -= update

    def get_default_learning_rate(self, batch_size: int, sgd_learning_rate: float) -> float:
        return float(min(0.0002 * batch_size**0.5, 0.005))


@dataclass(frozen=True, kw_only=True)
class FOOF(Optimizer):
    """d = (C + damping · mean(diag C) · I)⁻¹ g;  v ← μ v + η d;  W ← (1 − η λ) W − v

    C is the covariance of the layer's inputs. Correlated inputs make the loss ill-conditioned, so that SGD
    oscillates, and preconditioning by C⁻¹ removes that. Benzing 2022, arXiv 2201.12250.

    A few eigenvectors hold most of C. Giving all others the smallest of those eigenvalues makes the inverse
    (I − U Uᵀ) / base, where U has few columns. For a parameter whose inputs are not observed, d = g: momentum SGD.
    """

    momentum: float = 0.7  # μ
    weight_decay: float = 0.0  # λ
    damping: float = 0.5
    clip: float = 0.11

    def create_state(self, parameter: Parameter) -> OptimizerState:
        value = parameter.value
        state = {"velocity": np.zeros_like(value), "base": np.ones_like(value, shape=1)}
        if isinstance(parameter, Weights):
            rank = min(len(value), max(64, len(value) // 8), 256)
            state["directions"] = np.zeros_like(value, shape=(len(value), rank))  # U
        return state

    def update_parameter(
        self, parameter: Parameter, gradient: Array, state: OptimizerState, learning_rate: float, step: int
    ) -> None:
        if (u := state.get("directions")) is None:
            update = gradient.copy()
        else:
            update = u @ (u.T @ gradient)
            np.subtract(gradient, update, update)  # base · d
        base = state["base"][0].astype(np.float64)
        scale = learning_rate / base
        if self.clip:
            # √(d · g) estimates how far a step with η = 1 would move the layer's outputs.
            norm = np.sqrt(abs(np.vdot(update, gradient)) / base)
            scale *= self.clip / np.maximum(norm, self.clip)
        update *= scale.astype(update.dtype)
        velocity = state["velocity"]
        velocity *= self.momentum
        velocity += update
        parameter.value *= 1 - learning_rate * self.weight_decay
        parameter.value -= velocity

    def get_default_learning_rate(self, batch_size: int, sgd_learning_rate: float) -> float:
        return float(min(0.2 * batch_size**0.5, 3.25) * (1 - self.momentum))

    def needs_inputs(self, step: int) -> bool:
        """Covariances change quickly at first and then settle, so the intervals grow."""
        return step in (0, 4, 16, 48, 128) or step % 256 == 0

    def observe_inputs(self, inputs: Array, state: OptimizerState) -> None:
        with suppress(np.linalg.LinAlgError):  # the inputs have overflowed, which the loss is about to show
            basis = find_principal_subspace(inputs, state["directions"].shape[1])
            projected = basis.T @ inputs
            eigenvalues, eigenvectors = np.linalg.eigh(projected @ projected.T / inputs.shape[1])  # ascending
            damped = eigenvalues + self.damping * np.vdot(inputs, inputs) / inputs.size
            state["directions"][:] = basis @ eigenvectors * np.sqrt(1 - damped[0] / damped)
            state["base"][:] = damped[0]


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "rmsprop": RMSprop, "adam": Adam, "foof": FOOF}

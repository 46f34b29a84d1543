"""A user's layers, losses and optimizers, through the library."""

from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn, optim
from mnist_bp.optim.optimizers import OPTIMIZERS
from tests.support import edit_archive, read_weights

SHORT_RUN = {"train_size": 2000, "min_epoch_size": 0, "epochs": 2, "batch_size": 100}


class Scale(nn.Layer):
    def build(self, input_shape, rng):
        self.gain = nn.Parameter(np.ones((*input_shape, 1)))
        return input_shape

    def forward(self, x, context):
        return self.gain.value * x, x

    def backward(self, grad_output, cache, context):
        context.add_gradient(self.gain, (grad_output * cache).sum(axis=-1, keepdims=True))
        return self.gain.value * grad_output


class NoisyBlock(nn.Layer):
    """It has constructor arguments, inner layers, random numbers, and state that is neither argument nor parameter."""

    offset = 0.0

    def __init__(self, inner, deviation, signs=(1, -1), function=np.negative):
        self.inner, self.deviation, self.signs, self.function = {"layers": [inner]}, deviation, signs, function

    def build(self, input_shape, rng):
        shape = self.inner["layers"][0].build(input_shape, rng)
        self.mask, self.running_mean = rng.choice(self.signs, (*shape, 1)), np.zeros((*shape, 1))
        return shape

    def forward(self, x, context):
        y, cache = self.inner["layers"][0].forward(x, context)
        if context.training:
            context.update_buffer(self, "running_mean", 0.9 * self.running_mean + 0.1 * y.mean(axis=-1, keepdims=True))
            y = y + context.rng.normal(0, self.deviation, y.shape)
        return self.function(self.mask * (y - self.running_mean)) + self.offset, cache

    def backward(self, grad_output, cache, context):
        return self.inner["layers"][0].backward(self.function(self.mask * grad_output), cache, context)


class Hinge(nn.Loss):
    def forward(self, logits, targets):
        return np.maximum(0, 1 - (2 * targets - 1) * logits).sum(axis=0) - 20  # a loss may be negative

    def backward(self, logits, targets):
        assert set(np.unique(targets)) == {0, 1}
        return -(2 * targets - 1) * ((2 * targets - 1) * logits < 1)


class Signum(optim.Optimizer):
    def __init__(self, momentum):
        self.momentum = momentum

    def create_state(self, parameter):
        return {"mean": np.zeros(parameter.value.shape), "count": 0}

    def update_parameter(self, parameter, gradient, state, learning_rate, step):
        assert state["count"] == step
        state["count"] = state["count"] + 1
        state["decay"] = state.get("decay", 1.0) * 0.999  # a Python float, which must not come back as a float64
        gradient = gradient * state["decay"]
        state["mean"] = self.momentum * state["mean"] + gradient
        parameter.value -= learning_rate * np.tanh(1e4 * state["mean"])


CUSTOM_OBJECTS = {each.__name__: each for each in (Scale, NoisyBlock, Hinge, Signum, np.negative)}


def create_network(units=30):
    block = NoisyBlock(nn.Dense(units), np.float32(0.1), np.array([1, -1]), function=np.negative)
    block.offset = 0.25
    return nn.Sequential([nn.Dense(units), Scale(), nn.ReLU(), block, nn.BatchNorm(), nn.ReLU(), nn.Dense(10)])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains_a_custom_parameter_of_a_copy(optimizer):
    network = nn.Sequential([nn.Dense(30), Scale(), nn.ReLU(), nn.Dense(10)])
    result = mnist_bp.train("sample", network=network, optimizer=optimizer, **SHORT_RUN | {"epochs": 8})
    gain = result.model.network.layers[1].gain.value
    assert result.test_error < 0.25 and gain.dtype == np.float32 and gain.std() > 0.005
    assert not network.shapes and not network.list_parameters()


@pytest.mark.parametrize(
    "parts", [{}, {"loss": Hinge(), "optimizer": Signum(0.9), "lr": 0.003}], ids=["foof", "custom"]
)
def test_resume_on_two_threads_is_bit_identical(parts):
    options = {"network": create_network(300), "threads": 2, "check_every": 1, "checkpoint_every": 1, **parts}
    options |= SHORT_RUN | {"batch_size": 500, "epochs": 3, "components": 0}
    expected = mnist_bp.train("sample", run="expected", **options)
    assert expected.test_error < 0.6 and np.load("expected/checkpoints/epoch-0001.npz")["buffers.1"].any()
    assert '"shard_count": 2' in str(np.load("expected/checkpoints/epoch-0001.npz")["meta"])

    def interrupt(metrics):
        raise KeyboardInterrupt

    for resume_options in (options, {"custom_objects": CUSTOM_OBJECTS}):
        with pytest.raises(KeyboardInterrupt):
            mnist_bp.train("sample", run="run", restart=True, on_epoch=interrupt, preset="standard", **options)
        epochs = []
        history = mnist_bp.train("sample", run="run", on_epoch=epochs.append, **resume_options).history
        assert read_weights("run") == read_weights("expected") and len(epochs) == 2
        assert [metrics.loss for metrics in history] == [metrics.loss for metrics in expected.history]


@pytest.mark.parametrize("is_table", [False, True])
def test_a_model_is_saved_and_loaded_with_its_custom_objects(sample, is_table):
    network = nn.Sequential([Scale(), *create_network().layers, Scale()])  # so that nothing can be folded
    result = mnist_bp.train(
        "sample", network=network, loss=Hinge(), read_as="table" if is_table else "auto", **SHORT_RUN
    )
    for _ in range(2):
        result.model.save("model.npz")
    model, x = mnist_bp.load("model.npz", custom_objects=CUSTOM_OBJECTS), sample.test.inputs
    np.testing.assert_array_equal(model.predict_proba(x), result.model.predict_proba(x))
    evaluation = model.evaluate(x, sample.test.labels)
    assert evaluation.error == result.test_error < 0.5 and evaluation.calibration_error() < 0.1


def test_a_missing_or_changed_custom_object_is_named_and_changes_no_file(cli):
    mnist_bp.train("sample", network=[nn.Dense(9), Scale(), nn.Dense(10)], run="run", **SHORT_RUN)
    files = {path: path.read_bytes() for path in Path("run").rglob("*.npz")}
    with pytest.raises(mnist_bp.UserError, match=r'custom_objects={"Scale": Scale}'):
        mnist_bp.load("run")
    for command in ("evaluate", "train", "train --restart", "export model.onnx"):
        assert "Scale" in cli.error(*command.split(), "--run", "run")
    changed = type("Scale", (nn.BatchNorm,), {})
    with pytest.raises(mnist_bp.UserError, match="Scale has changed since it was saved"):
        mnist_bp.train(run="run", custom_objects={"Scale": changed})
    with pytest.raises(mnist_bp.UserError, match=r"the run has .*units=9.* you gave .*units=8"):
        mnist_bp.train(run="run", network=[nn.Dense(8), Scale(), nn.Dense(10)])
    assert {path: path.read_bytes() for path in Path("run").rglob("*.npz")} == files
    assert cli.json("compare", "run")["groups"][0]["test_error"] == cli.json("status", "run")[0]["test_error"]
    assert mnist_bp.train(run="run", restart=True, network=[nn.Dense(10)]).test_error < 0.5


def test_a_subclass_with_a_builtin_name_is_not_taken_for_the_builtin(sample):
    class Dense(nn.Dense):
        def forward(self, x, context):
            z, cache = super().forward(x, context)
            return np.tanh(z), (cache, np.tanh(z))

        def backward(self, grad_output, cache, context):
            return 1 * super().backward(grad_output * (1 - cache[1] ** 2), cache[0], context)

    network = nn.Sequential([Dense(30), nn.ReLU(), Dense(10)])
    assert mnist_bp.gradcheck(network, (5,))
    model = mnist_bp.train("sample", network=network, **SHORT_RUN).model
    assert model.network.layers[0].weights.shape == (785, 30) and model.logit_scale == model.inverse_temperature != 1
    model.save("model.npz")
    with pytest.raises(mnist_bp.UserError, match="not part of mnist-bp: Dense"):
        mnist_bp.load("model.npz")


@pytest.mark.parametrize("read_as", ["auto", "table"])
def test_trained_layers_keep_their_arrays_in_any_container(sample, read_as):
    first = mnist_bp.train("sample", arch="dense30,bn,relu", read_as=read_as, **SHORT_RUN)
    dense, norm, relu, output = first.model.network.layers
    norm.momentum = 0
    for network in (first.model.network, [dense, nn.Sequential([norm, relu]), nn.Dropout(0.1), output]):
        second = mnist_bp.train("sample", network=network, read_as=read_as, lr=1e-12, **SHORT_RUN)
        assert second.test_error == pytest.approx(first.test_error, abs=0.001) and first.test_error < 0.4
    second = mnist_bp.train("sample", network=[dense, nn.Dense(10)], read_as=read_as, lr=1e-12, **SHORT_RUN)
    np.testing.assert_allclose(second.model.network.layers[0].weights.value, dense.weights.value, atol=1e-4)
    with pytest.raises(mnist_bp.UserError, match="already built for another input size"):
        mnist_bp.train("sample", network=[nn.Dense(9), output])


def test_shared_layers_and_later_changes_to_attributes_are_saved(sample):
    class Gate(nn.Layer):
        def __init__(self):
            self.sigmoid, self.mask = nn.Sigmoid(), np.array([-np.inf])
            self.signs = list(np.random.choice([1, -1], 9))

        def forward(self, x, context):
            gate, _ = self.sigmoid.forward(np.c_[self.signs] * x, context)
            return self.factor * gate, gate

        def backward(self, grad_output, cache, context):
            return np.c_[self.signs] * self.sigmoid.backward(self.factor * grad_output, cache, context)

    shared, gate, loss = nn.Dense(9), Gate(), Hinge()
    gate.factor, loss.unused = np.sqrt(2), np.arange(3)
    network = [Block(nn.Tanh), shared, nn.LeakyReLU(0.3), shared, gate, nn.Dense(10)]
    assert mnist_bp.gradcheck(network, 5) and mnist_bp.gradcheck(network, inputs=np.eye(4))
    expected = mnist_bp.train("sample", network=network, loss=loss, run="run", **SHORT_RUN).model
    for path in ("run/model.npz", "run/checkpoints/save-0002-00000000.npz"):
        model = mnist_bp.load(path, custom_objects={"Block": Block, "Gate": Gate, "Hinge": Hinge})
        np.testing.assert_array_equal(*(each.predict_proba(sample.test.inputs) for each in (model, expected)))
        assert model.network.layers[1] is model.network.layers[3] and model.loss.unused.tolist() == [0, 1, 2]


def test_a_mixin_that_overrides_a_method_disables_the_fast_paths():
    mixin = type("Mixin", (), {"forward": Scale.forward})
    assert not type("Mixed", (mixin, nn.Dense), {}).is_dense and type("Renamed", (nn.Dense,), {}).is_dense


def create_faulty_scale(**methods):
    return type("Faulty", (Scale,), methods)()


def store_input(self, x, context):
    self.x = x
    return Scale.forward(self, x, context)


def add_to_input(self, x, context):
    x += 1
    return Scale.forward(self, x, context)


def overwrite_grad_output(self, grad_output, cache, context):
    grad_output *= 2
    return Scale.backward(self, grad_output, cache, context)


def store_shape(self, x, context):
    self.cache = (x.shape,)
    return Scale.forward(self, x, context)


def update_in_backward(self, grad_output, cache, context):
    self.gain.value -= 0.01
    return Scale.backward(self, grad_output, cache, context)


def train_hidden_parameter(self, grad_output, cache, context):
    context.add_gradient(nn.Parameter(np.ones(2)), np.ones(2))
    return Scale.backward(self, grad_output, cache, context)


FAULTS = {
    "Faulty.forward changed": {"forward": store_shape},
    "Faulty.backward changed": {"backward": update_in_backward},
    "Faulty.backward added a gradient for a parameter that would not be trained": {"backward": train_hidden_parameter},
    "Faulty.forward updates the buffer 'mean'": {
        "forward": lambda self, x, context: context.update_buffer(self, "mean", x) or (x, x)
    },
    "Dense.forward was called before build": {
        "__init__": lambda self: setattr(self, "inner", nn.Dense(9)),
        "forward": lambda self, x, context: self.inner.forward(x, context),
    },
    "Faulty.gain received no gradient": {"backward": lambda self, grad_output, cache, context: grad_output},
    r"Faulty.gain has shape \(9, 1\), but its gradient has shape \(9,\)": {
        "backward": lambda self, grad_output, cache, context: context.add_gradient(self.gain, grad_output.sum(axis=1))
    },
    r"Faulty.backward returned shape \(9, 1\)": {"backward": lambda *arguments: Scale.backward(*arguments)[:, :1]},
    "Faulty.backward returned NoneType": {"backward": lambda *arguments: None},
    "Faulty.backward modified grad_output": {"backward": overwrite_grad_output},
    "Faulty.forward must return a pair": {"forward": lambda self, x, context: x},
    r"Faulty.forward returned shape \(7, 9\)": {"forward": lambda self, x, context: (x.T, x)},
    "Faulty.forward modified its input": {"forward": add_to_input},
    "Faulty.forward changed the layer's attributes": {"forward": store_input},
    "Faulty.forward is nondeterministic": {"forward": lambda self, x, context: (x + np.random.random(x.shape), x)},
    "Faulty.build must return the output shape": {"build": lambda *arguments: None},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_interface_is_an_error_that_names_the_class(message):
    faulty = create_faulty_scale(**FAULTS[message])
    network = nn.Sequential([nn.Dense(9), nn.Residual([nn.Tanh(), faulty]), nn.Dense(10)])
    with pytest.raises(mnist_bp.UserError, match=message):
        mnist_bp.train("sample", network=network, run="run", **SHORT_RUN)
    with pytest.raises(mnist_bp.UserError, match=message):
        mnist_bp.gradcheck(network, input_shape=(5,))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("base", "method"), [(nn.Layer, "backward"), (nn.Loss, "forward"), (optim.Optimizer, "update")]
)
def test_a_missing_method_is_an_error_that_names_the_class(base, method):
    with pytest.raises(TypeError, match=f"Incomplete.*{method}"):
        type("Incomplete", (base,), {})()


def create_optimizer(update_parameter):
    methods = {"__init__": lambda self: setattr(self, "sums", {}), "update_parameter": update_parameter}
    return type("Faulty", (optim.Optimizer,), methods)()


class Block(nn.Sequential):
    def __init__(self, activation_class):
        self.activation_class = activation_class
        super().__init__([])

    def build(self, input_shape, rng):
        self.layers += [nn.Dense(9), self.activation_class()]
        return super().build(input_shape, rng)


def create_extended_network():
    block = Block(nn.ReLU)
    block.layers.append(nn.Tanh())
    return [block, nn.Dense(10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": type("Mean", (Hinge,), {"forward": lambda *_: 0.5})()}, r"Mean.forward returned shape \(\)"),
        ({"optimizer": create_optimizer(lambda self, parameter, *_: parameter.value - 1)}, "Faulty.* returned a value"),
        ({"optimizer": create_optimizer(lambda self, p, g, *_: self.sums.update({id(p): g}))}, "Faulty keeps changing"),
        ({"network": create_extended_network(), "run": "run"}, "Block cannot be saved"),
        ({"loss": Hinge}, "an instance of a subclass of Loss"),
        ({"network": [nn.Dense(9)]}, "9 outputs, but the data has 10 classes"),
        ({"network": [nn.ReLU]}, "takes instances of nn.Layer"),
        ({"network": [nn.Dense(10)], "hidden": 9}, "--hidden has no effect"),
        ({"network": [Scale(), nn.Dense(10)], "components": 9}, "Scale, needs the pixels"),
        ({"optimizer": optim.Adam(), "momentum": 0.5}, "momentum has no effect"),
        ({"network": [NoisyBlock(nn.Dense(10), 0, function=lambda x: x)], "run": "run"}, "NoisyBlock cannot be saved"),
    ],
)
def test_a_wrong_argument_is_refused(options, message):
    with pytest.raises(mnist_bp.UserError, match=message):
        mnist_bp.train("sample", **options)


def test_a_description_cannot_call_anything_but_components(cli):
    mnist_bp.train("sample", arch="none", **SHORT_RUN).model.save("model.npz")
    for description in ("open('called', 'w')", "np.save('called', 1)", "nn.Dense.__init__.__globals__", "nn.Dense(10"):
        edit_archive("model.npz", lambda meta, arrays, text=description: meta.update(network=text))
        with pytest.raises(mnist_bp.UserError):
            mnist_bp.load("model.npz", custom_objects={"open": open})
    assert not list(Path().glob("called*"))


def test_gradcheck_names_the_class_whose_backward_is_wrong():
    def omit_gain(self, grad_output, cache, context):
        Scale.backward(self, grad_output, cache, context)
        return grad_output  # correct as long as the gain is 1

    wrong_input = create_faulty_scale(backward=omit_gain)
    wrong_gain = create_faulty_scale(
        backward=lambda self, g, cache, context: Scale.backward(self, g, 2 * cache, context)
    )
    wrong_slope = type("Faulty", (nn.Tanh,), {"multiply_by_slope": nn.Sigmoid.multiply_by_slope})()
    for faulty in (wrong_input, wrong_gain, wrong_slope):
        for network in (faulty, nn.Sequential([nn.Dense(4), NoisyBlock(faulty, 0.1), Scale(), nn.Dense(3)])):
            report = mnist_bp.gradcheck(network, input_shape=(5,))
            assert not report and str(report).endswith("Faulty.backward is wrong.")
    wrong_loss = type("Faulty", (nn.CrossEntropy,), {"backward": lambda self, logits, targets: logits - targets})()
    assert mnist_bp.gradcheck(create_network(), (5,), loss=wrong_loss).faulty_class == "Faulty"
    assert mnist_bp.gradcheck(create_network(), (5,), loss=Hinge())

"""Every layer, loss and elementwise optimizer against PyTorch's, in float64."""

from itertools import product

import numpy as np
import pytest

from mnist_bp import nn, optim
from mnist_bp.nn.losses import LOSSES
from tests.nn.networks import LAYER_CASES, assert_all_close, create_network, create_step, run_steps

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def to_torch_layout(x):
    return x.permute(3, 2, 0, 1) if x.ndim == 4 else x.T


class TorchNetwork:
    """The same network, computed by PyTorch on copies of our arrays."""

    def __init__(self, network):
        self.network = network
        self.parameters = {each: torch.tensor(each.value, requires_grad=True) for each in network.list_parameters()}
        self.statistics = {
            layer: [torch.tensor(layer.running_mean[:, 0]), torch.tensor(layer.running_variance[:, 0])]
            for layer in network.list_layers()
            if isinstance(layer, nn.BatchNorm)
        }

    def forward(self, x, training, layer=None):
        layer = layer or self.network
        own = [self.parameters[parameter] for parameter in layer.list_parameters()]
        match layer:
            case nn.Sequential():
                y = x
                for inner in layer.layers:
                    y = self.forward(y, training, inner)
                return x + y if isinstance(layer, nn.Residual) else y
            case nn.Dense():
                return functional.linear(x.movedim(1, -1).flatten(1), own[0][:-1].T, own[0][-1])
            case nn.Conv2d(kernel_size=size, stride=stride, padding=padding):
                filters = to_torch_layout(own[0][:-1].view(size, size, -1, layer.filters))
                padding = size // 2 if padding and stride > 1 else padding  # PyTorch's "same" needs a stride of 1
                return functional.conv2d(x, filters, own[0][-1], stride, padding)
            case nn.BatchNorm():
                return functional.batch_norm(x, *self.statistics[layer], own[0][:, 0], own[1][:, 0], training)
            case nn.LayerNorm():
                return functional.layer_norm(x, x.shape[1:], *(to_torch_layout(values)[0] for values in own))
        return {
            nn.MaxPool2d: lambda x: functional.max_pool2d(x, layer.size),
            nn.AvgPool2d: lambda x: functional.avg_pool2d(x, layer.size),
            nn.GlobalAvgPool2d: lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1),
            nn.Dropout: lambda x: functional.dropout(x, layer.rate, training),
            nn.Sigmoid: torch.sigmoid,
            nn.Tanh: torch.tanh,
            nn.ReLU: functional.relu,
            nn.LeakyReLU: functional.leaky_relu,
            nn.GELU: lambda x: functional.gelu(x, approximate="tanh"),
        }[type(layer)](x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("spec", "shape"), LAYER_CASES)
def test_outputs_and_gradients(spec, shape):
    for training in {False, "dropout" not in spec}:
        network, rng, context = create_network(spec, shape), np.random.default_rng(0), nn.Context(training)
        x, grad_output = rng.normal(size=(*shape, 3)), rng.normal(size=(*network.shapes[-1], 3))
        y, cache = network.forward(x, context)
        grad_input = network.backward(grad_output, cache, context)

        reference, torch_x = TorchNetwork(network), torch.tensor(x, requires_grad=True)
        torch_y = reference.forward(to_torch_layout(torch_x), training)
        torch_y.backward(to_torch_layout(torch.tensor(grad_output)))
        assert_all_close([to_torch_layout(torch.tensor(y)), grad_input], [torch_y.detach(), torch_x.grad])
        for parameter, tensor in reference.parameters.items():
            assert_all_close([context.gradients[parameter]], [tensor.grad])


OPTIMIZERS = [
    (
        optim.SGD(momentum=0.9, weight_decay=0.01),
        lambda tensors: torch.optim.SGD(tensors, 0.01, 0.9, weight_decay=0.01),
    ),
    (optim.Adam(weight_decay=0.01), lambda tensors: torch.optim.AdamW(tensors, 0.01, weight_decay=0.01)),
    (optim.RMSprop(momentum=0.5), lambda tensors: torch.optim.RMSprop(tensors, 0.01, momentum=0.5)),
]
SPECS = [
    "conv3k3s2,maxpool2,sigmoid,conv4k2,leaky-relu,dense5,tanh",
    "conv3k3same,bn,relu,maxpool2,res(conv3k3same,bn,gelu),avgpool2,dense5,ln,relu",
]


@pytest.mark.parametrize(("spec", "loss", "optimizers"), list(product(SPECS, LOSSES, OPTIMIZERS)))
def test_five_training_steps(spec, loss, optimizers):
    step, batch = create_step(spec, optimizers[0], 8, 5, loss, (13, 10, 1))
    reference = TorchNetwork(step.network)
    optimizer = optimizers[1](reference.parameters.values())
    inputs, targets = (to_torch_layout(torch.tensor(values)).split(8) for values in (batch.inputs, batch.targets))
    for x, t in zip(inputs, targets, strict=True):
        z = reference.forward(x, training=True)
        optimizer.zero_grad()
        ((z.sigmoid() - t).square().sum() / 16 if loss == "mse" else functional.cross_entropy(z, t)).backward()
        optimizer.step()
    expected = [tensor.detach() for tensor in reference.parameters.values()]
    expected += [values[:, None] for pair in reference.statistics.values() for values in pair]
    # A bias before batch normalization has a gradient of rounding errors, which Adam and RMSprop amplify.
    assert_all_close(run_steps(step, batch, [0.01] * 5)[:-1], expected, 1e-8)

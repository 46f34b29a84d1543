import random
import re

import numpy as np
import pytest

import mnist_bp
from mnist_bp import config
from mnist_bp.nn.activations import ACTIVATIONS
from mnist_bp.nn.losses import LOSSES
from mnist_bp.nn.spec import format_spec, parse_spec
from mnist_bp.optim.optimizers import OPTIMIZERS
from tests.nn.networks import ANY_SHAPE_SPECS, IMAGE_SPECS, create_network
from tests.support import posix_only, read_metadata, read_weights

SHORT_RUN = ("--data", "sample", "--train-size", 800, "--min-epoch-size", 0, "--batch-size", 50, "--epochs", 1)


def test_option_choices_are_the_registries():
    names = config.ACTIVATION_NAMES, config.LOSS_NAMES, config.OPTIMIZER_NAMES
    assert names == tuple(map(tuple, (ACTIVATIONS, LOSSES, OPTIMIZERS)))


def draw_spec(rng, depth=0):
    items = rng.choices(IMAGE_SPECS + ANY_SHAPE_SPECS, k=rng.randint(1, 4))
    return ",".join(f"res({draw_spec(rng, depth + 1)})" if depth < 3 and rng.random() < 0.2 else item for item in items)


@pytest.mark.parametrize("seed", range(10))
def test_a_spec_round_trips_and_a_mutated_one_is_refused_or_read_as_written(seed):
    rng = random.Random(seed)
    for _ in range(100):
        spec = draw_spec(rng)
        assert (
            format_spec(parse_spec(spec)) == format_spec(parse_spec(re.sub(r"([(),])", r" \1 ", spec.upper()))) == spec
        )
        index = rng.randrange(len(spec))
        mutated = spec[:index] + rng.choice(["", ",", "(", ")", "x"]) + spec[index + rng.randint(0, 1) :]
        try:
            layers = parse_spec(mutated)
        except ValueError:
            continue
        assert format_spec(layers) == mutated.replace("dropout.", "dropout0.")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dense10,conv3", "'conv3' is not a layer"),
        ("dense0", "'dense0' is not a layer"),
        ("dropout1.5", "'dropout1.5' is not a layer"),
        ("relu,,bn", "'' is not a layer"),
        ("res(relu", "not closed"),
        ("relu)", "after 'relu' is unmatched"),
        ("res(relu)bn", "comma is missing before 'bn'"),
        ("bn(relu)", "only res takes"),
        ("res(" * 50 + "bn" + ")" * 50, "at most 20 deep"),
        (
            "conv4k5,maxpool4,conv4k7",
            "conv4k7 does not fit an input of 6x6x4: it needs at least 7x7.\n.*28x28x1\n.*24x24x4",
        ),
        ("dense9,maxpool2", "maxpool2 does not fit an input of 9: it needs images"),
        ("conv4k3,res(conv8k3same)", r"res\(conv8k3same\) does not fit an input of 26x26x4: .* is 26x26x8"),
        ("res(gap,conv1k1)", "conv1k1 does not fit an input of 1: it needs images"),
        pytest.param("dense9999999,dense9999999", "needs about .* GB", marks=posix_only),
    ],
)
def test_a_bad_spec_is_refused_with_its_item_and_shapes(cli, spec, message):
    assert re.search(message, cli.error("train", "--data", "sample", "--arch", spec, "--run", "run", status=2))
    assert not (cli.directory / "run").exists()


def test_the_short_form_is_the_same_network(cli):
    cli(
        "train",
        *SHORT_RUN,
        "--conv",
        "4k5s2p2",
        "--hidden",
        9,
        "--activation",
        "tanh",
        "--dropout",
        0.1,
        "--run",
        "short",
    )
    cli("train", *SHORT_RUN, "--arch", "conv4k5s2,maxpool2,tanh,dense9,tanh,dropout0.1", "--run", "arch")
    assert read_weights("short") == read_weights("arch") and sorted(read_weights("arch")) == [
        "b0",
        "b1",
        "b2",
        "w0",
        "w1",
        "w2",
    ]
    assert [read_metadata("arch/model.npz")[key] for key in ("conv", "activation")] == ["4k5s2p2", "tanh"]
    assert "--hidden has no effect" in cli.error("train", *SHORT_RUN, "--arch", "dense9", "--hidden", 9, status=2)


def test_a_model_that_is_not_a_short_form_does_not_claim_an_activation():
    mnist_bp.train("sample", arch="dense9,tanh,dense9,relu", epochs=1, min_epoch_size=0).model.save("model.npz")
    assert not read_metadata("model.npz").keys() & {"activation", "conv"}


def test_every_command_takes_an_arch(cli):
    spec = "conv4k5s3,bn,relu,res(conv4k3same,gelu),gap"
    lines = cli("train", *SHORT_RUN, "--arch", spec, "--summary", "--run", "run").stderr.splitlines()
    assert {("conv4k5s3", "8x8x4", "104"), ("bn", "8x8x4", "8"), ("conv4k3same", "8x8x4", "148")} < {
        tuple(line.split()) for line in lines
    }
    assert cli.json("gradcheck", "--arch", spec)["passed"] and cli.json("gradcheck", "--run", "run/model.npz")["passed"]
    assert cli.json("status", "run")[0]["network"] == f"{spec},dense10"
    cli("plot", "--run", "run")
    groups = cli.json("sweep", *SHORT_RUN, "--vary", "arch=bn,dense9 res(ln),dense9")["groups"]
    assert {group["settings"]["arch"] for group in groups} == {"bn,dense9", "res(ln),dense9"}
    assert "the run has" in cli.error("train", "--run", "run", "--arch", "dense9", status=2)
    for options, expected in (
        (("--hidden", 7), "784-7-10"),
        (("--arch", "ln"), "ln,dense10"),
        (("--arch", "auto"), "784-448-224-10"),
    ):
        cli("train", "--run", "run", "--restart", *options)
        assert cli.json("status", "run")[0]["network"] == expected


def test_same_padding_keeps_the_size_for_any_kernel():
    for size, stride in np.ndindex(9, 3):
        network = create_network(f"conv1k{size + 1}s{stride + 1}same", (7, 6, 1))
        assert network.shapes[-1] == (-(-7 // (stride + 1)), -(-6 // (stride + 1)), 1)

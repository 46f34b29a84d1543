"""The result of training: a network on raw inputs, and its predictions."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from mnist_bp.arrays import Array, Indices, Shape, load_array_module, to_numpy
from mnist_bp.config import validate_options
from mnist_bp.data.dataset import Inputs, Labels, ReadOptions, to_columns
from mnist_bp.data.preprocessing import apply_standardization
from mnist_bp.data.schema import DatasetInfo, InputSchema
from mnist_bp.data.sources import load_inputs
from mnist_bp.data.store import DatasetStore
from mnist_bp.metrics import Evaluation, select_test_split
from mnist_bp.nn import Context, Loss, Sequential
from mnist_bp.nn.losses import compute_softmax
from mnist_bp.nn.spec import format_network
from mnist_bp.utils.threads import parallel_map

if TYPE_CHECKING:
    from mnist_bp.data.conversion import ConvertedSplit

Result = TypeVar("Result")

FORMAT_1_LABEL_SMOOTHING = 0.25  # format 1 did not record it, and most of its presets had this value
CACHE_FLOATS = 2**21  # about what a core's caches hold
MAX_INFERENCE_BATCH_SIZE = 512
GPU_BATCH_FACTOR = 16


class TopTwo(NamedTuple):
    """For each sample, the most probable class and the runner-up: (2, samples)."""

    class_indices: Indices
    confidence: Array


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    network: Sequential
    loss: Loss
    data_info: DatasetInfo
    inverse_temperature: float | None  # None if the model is not calibrated
    provenance: dict[str, Any] = field(default_factory=dict)
    # These three are folded into the first and last layer if those are dense.
    scaling: Array | None = None
    logit_scale: float = 1.0
    logit_offsets: Array | None = None  # for --class-weight; they are added before the scale is applied
    device: str = "cpu"  # where it predicts; `network` always holds NumPy arrays

    @property
    def classes(self) -> Labels:
        """The label of each column of `predict_proba`."""
        return np.array(self.data_info.classes)

    def predict(self, x: Any, *, pixel_range: Sequence[float] = (), device: str | None = None) -> Labels:
        """Return a label for each sample. `x` is an array with a row for each, or a data file."""
        inputs = self.load_inputs(x, None, pixel_range).inputs
        labels: Labels = self.classes[self.to_device(device).predict_top_two(inputs).class_indices[0]]
        return labels

    def predict_proba(self, x: Any, *, pixel_range: Sequence[float] = (), device: str | None = None) -> Array:
        """Return each class's probability: (samples, classes)."""
        model, inputs = self.to_device(device), self.load_inputs(x, None, pixel_range).inputs
        return np.vstack(model.map_logits(inputs, lambda logits: self.compute_outputs(logits).T))

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        *,
        label: str | None = None,
        pixel_range: Sequence[float] = (),
        store: DatasetStore | None = None,
        device: str | None = None,
    ) -> Evaluation:
        """Score arrays, or the test split of what --data takes. The default is that of the model's own data."""
        options = self._create_read_options(label, pixel_range)
        split, source = select_test_split(self.data_info, x if y is None else (x, y), options, store or DatasetStore())
        model = self.to_device(device)

        def score_batch(rows: slice) -> tuple[Array, ...]:
            logits = model.compute_logits(split.inputs[rows])
            with np.errstate(all="ignore"):
                true_outputs = np.take_along_axis(self.compute_outputs(logits), split.labels[None, rows], axis=0)[0]
            return *(field[0] for field in self.get_top_two(logits)), true_outputs

        scores = map(np.concatenate, zip(*model.map_batches(len(split), score_batch), strict=True))
        record = self.data_info.split
        majority_class = int(np.argmax(record.class_counts if record else np.bincount(split.labels)))
        return Evaluation(split, source, len(self.data_info.classes), majority_class, *scores)

    def to_device(self, device: str | None) -> Self:
        """Return a model that predicts on `device`. None keeps this model's."""
        if device is None or device == self.device:
            return self
        load_array_module(device)
        return replace(self, device=device)

    @cached_property
    def _network_on_device(self) -> Sequential:
        if self.device == "cpu":
            return self.network
        network = deepcopy(self.network)
        network.convert_arrays(load_array_module(self.device).asarray)
        return network

    @cached_property
    def _floats_per_sample(self) -> int:
        return count_floats_per_sample(self.network)

    def load_inputs(self, x: Any, label: str | None = None, pixel_range: Sequence[float] = ()) -> "ConvertedSplit":
        """Read `x` as the training data was read."""
        return load_inputs(x, DatasetStore(), self._create_read_options(label, pixel_range))

    def _create_read_options(self, label: str | None, pixel_range: Sequence[float]) -> ReadOptions:
        stated = validate_options({"pixel_range": pixel_range}) if pixel_range else {}
        return ReadOptions(label, schema=self.data_info.schema, **stated)

    @np.errstate(all="ignore")
    def compute_logits(self, inputs: Inputs) -> Array:
        """For one batch: (classes, samples)."""
        xp = load_array_module(self.device)
        x = to_columns(xp.asarray(self.data_info.schema.impute_missing(inputs)))
        if self.scaling is not None:
            x = apply_standardization(xp.asarray(self.scaling), x)
        logits, _ = self._network_on_device.forward(x.reshape(*self.network.shapes[0], -1), Context())
        offsets = 0 if self.logit_offsets is None else self.logit_offsets[:, None]
        return (to_numpy(logits) + offsets) * self.logit_scale

    def compute_outputs(self, logits: Array) -> Array:
        """A calibrated model ends in a softmax, whatever its loss."""
        return self.loss.compute_outputs(logits) if self.inverse_temperature is None else compute_softmax(logits)

    def map_logits(
        self, inputs: Inputs, function: Callable[[Array], Result], threads: int | None = None
    ) -> list[Result]:
        """Return `function` of each batch's logits. With many classes, all the logits may not fit in memory."""
        return self.map_batches(len(inputs), lambda rows: function(self.compute_logits(inputs[rows])), threads)

    def map_batches(self, count: int, function: Callable[[slice], Result], threads: int | None = None) -> list[Result]:
        is_on_gpu = self.device != "cpu"
        batches = list_inference_batches(self._floats_per_sample, count, is_on_gpu)
        return parallel_map(function, batches, 1 if is_on_gpu else threads)

    def predict_top_two(self, inputs: Inputs, threads: int | None = None) -> TopTwo:
        return TopTwo(*map(np.hstack, zip(*self.map_logits(inputs, self.get_top_two, threads), strict=True)))

    @np.errstate(all="ignore")
    def get_top_two(self, logits: Array) -> TopTwo:
        """It overwrites `logits`."""
        outputs, samples, first = self.compute_outputs(logits), np.arange(logits.shape[1]), logits.argmax(axis=0)
        logits[first, samples] = -np.inf
        class_indices = np.stack([first, logits.argmax(axis=0)])
        return TopTwo(class_indices, outputs[class_indices, samples])

    def compute_similarity(self, logits: Array) -> Array:
        """Return the highest uncalibrated output, as a fraction of its training target.

        Calibration holds only for samples like the training data. This falls sooner for out-of-distribution ones.
        """
        settings = self.provenance.get("settings")
        smoothing = settings.get("label_smoothing", 0) if isinstance(settings, dict) else FORMAT_1_LABEL_SMOOTHING
        target = self.loss.create_targets(np.zeros(1, int), len(logits), smoothing).max()
        return np.asarray(self.loss.compute_outputs(logits / (self.inverse_temperature or 1)).max(axis=0) / target)

    def __repr__(self) -> str:
        return f"Model({format_network(self.network, self.network.shapes[0])}, trained on {self.data_info.source})"


def get_input_shape(schema: InputSchema) -> Shape:
    return (*schema.shape, 1)[:3] if schema.image_shape else schema.shape


def count_floats_per_sample(network: Sequential) -> int:
    """Estimate how many numbers one sample leaves in the layers' caches and outputs."""
    containers = [layer for layer in network.list_layers() if isinstance(layer, Sequential)]
    outputs = sum(math.prod(shape) for container in containers for shape in container.shapes[1:])
    return max(outputs, sum(weights.use_count * sum(weights.shape) for weights in network.list_weights()))


def list_inference_batches(floats_per_sample: int, sample_count: int, is_on_gpu: bool) -> list[slice]:
    """The batch size is a power of two, since BLAS works on whole tiles."""
    max_size = min(MAX_INFERENCE_BATCH_SIZE, CACHE_FLOATS // floats_per_sample)
    max_size = max(2, max_size * (GPU_BATCH_FACTOR if is_on_gpu else 1))
    size = 1 << max_size.bit_length() - 1
    return [slice(start, start + size) for start in range(0, sample_count, size)]

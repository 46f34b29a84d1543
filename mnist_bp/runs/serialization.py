"""Models and checkpoints as files: an .npz of arrays, with a JSON string named `meta`. docs/formats.md lists the keys.

Every stored key is written out here, so renaming an attribute changes no file.
"""

import io
import json
import logging
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mnist_bp.arrays import Array, Shape, to_numpy
from mnist_bp.components import (
    CustomObjects,
    Describer,
    describe_for_saving,
    get_custom_attributes,
    rebuild_component,
    set_custom_attributes,
)
from mnist_bp.config import OPTIONS, TrainingConfig, is_description, validate_options
from mnist_bp.data.files import ARCHIVE_ERRORS
from mnist_bp.data.schema import (
    COLUMN_ROLES,
    PIXEL_SCALINGS,
    ColumnEncoding,
    DatasetInfo,
    DigitLayout,
    InputSchema,
    SplitRecord,
)
from mnist_bp.errors import UsageError, UserError
from mnist_bp.model import Model, get_input_shape
from mnist_bp.nn import CrossEntropy, Loss, Sequential, Weights
from mnist_bp.nn.base import Component
from mnist_bp.nn.losses import LOSSES
from mnist_bp.nn.spec import build_network, find_short_form, format_spec
from mnist_bp.nn.tracing import validate_rebuilt_copy
from mnist_bp.optim import SGD
from mnist_bp.option_types import format_value
from mnist_bp.runs import migrations
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.training.factory import ComponentFactory, UserObjects
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.randomness import Purpose, create_rng
from mnist_bp.training.state import Origin, TrainingState
from mnist_bp.utils.files import atomic_write

logger = logging.getLogger(__name__)

FORMAT = 3
PROVENANCE_KEYS = ("command", "settings", "scores", "versions")
HISTORY_COLUMNS = 7  # before those of the gradient norms
SPLIT_KEYS = {  # of SplitRecord's fields, in order, with their types
    "test_count": int,
    "fold": int,
    "fold_count": int,
    "validation_count": int,
    "own_validation": bool,
    "cross_validated": bool,
    "class_counts": list,
    "row_hashes": str,
    "baseline_error": float,
    "scored_count": int,
}
SCALAR_TYPES: dict[str, Any] = {
    "batch_size": int,
    "epoch_size": int,
    "shard_count": int | None,
    "position": int,
    "loss_sum": float,
    "best_epoch": int | None,
    "seconds": float,
    "stopped_early": bool,
    "is_finished": bool,
    "test_error": float | None,
}


class CorruptFileError(UserError):
    """The file is not what was written."""


class UnknownFormatError(CorruptFileError):
    """The file is intact, but another program wrote it."""


class Archive(NamedTuple):
    path: Path
    meta: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def is_checkpoint(self) -> bool:
        return "weights.0" in self.arrays

    @contextmanager
    def convert_decoding_errors(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise CorruptFileError(f"{self.path} is damaged: {error} is missing or unknown") from error
        except (TypeError, ValueError, IndexError, AttributeError, UsageError) as error:
            raise CorruptFileError(f"{self.path} is damaged: {str(error).splitlines()[0].rstrip('.')}") from error

    def get_array(self, name: str, shape: Shape | None = None, kinds: str = "f", is_finite: bool = True) -> Array:
        values = self.arrays[name]
        if shape not in (None, values.shape) or values.dtype.kind not in kinds:
            raise ValueError(f"{name} is {values.dtype} shaped {values.shape}, but should be numbers shaped {shape}")
        if is_finite and not np.abs(values).max(initial=0) <= np.finfo(np.float32).max:
            raise ValueError(f"{name} holds values that are not finite")
        return np.asarray(values, order="C")

    def get_optional_array(self, name: str, shape: Shape) -> Array | None:
        return self.get_array(name, shape) if name in self.arrays else None

    def get_matching_arrays(self, prefix: str, templates: Sequence[Array]) -> list[Array]:
        """Only an array whose template is finite must be so: a user's mask may hold infinities."""
        return [
            self.get_array(f"{prefix}.{index}", template.shape, template.dtype.kind, bool(np.isfinite(template).all()))
            for index, template in enumerate(templates)
        ]


def write_archive(path: Path, meta: dict[str, Any], arrays: dict[str, Array]) -> None:
    text = json.dumps({"format": FORMAT, **meta, "arrays": list(arrays)}, allow_nan=False)
    # As np.savez does, but NumPy 2.0's leaves the zip open on a full disk, which ends in a traceback.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as members:
        for name, values in {**arrays, "meta": np.array(text)}.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def read_archive(path: Path) -> Archive:
    content = path.read_bytes()  # outside the try block, so that an unreadable file is not reported as corrupt
    unknown_format = UnknownFormatError(f"{path} is not a model or checkpoint from mnist-bp")
    if content.strip(b"\0") and not content.startswith(b"P") and b"meta.npy" not in content[-4096:]:
        raise unknown_format
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:

            def read_member(name: str) -> Array:
                # zipfile verifies a member's CRC only when it is read to its end.
                return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")))

            if b"meta.npy" not in content:
                raise unknown_format
            meta = json.loads(str(read_member("meta")), parse_constant=_reject_constant)
            if meta["format"] > FORMAT:
                raise UserError(
                    f"{path} is in format {meta['format']}, from a newer mnist-bp. This one reads up to format "
                    f"{FORMAT}: upgrade it."
                )
            return Archive(path, meta, {name: read_member(name) for name in meta["arrays"]})
    except (*ARCHIVE_ERRORS, OSError, KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{path} is damaged, or is not from mnist-bp") from error


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def save_model(path: Path, model: Model) -> None:
    archive = _encode_model(path, model)
    if archive.meta["custom_attributes"]:
        with _report_as_unsavable():
            copy = decode_model(archive, Describer(model.network, model.loss).custom_objects)
        validate_rebuilt_copy(model.network, model.loss, copy.network, copy.loss)
    write_archive(path, archive.meta, archive.arrays)


def validate_restorable(state: TrainingState) -> None:
    """Refuse, before any training, a run with a user's objects that could not be resumed exactly."""
    if any(is_description(name, value) for name, value in vars(state.config).items()):
        archive, describer = _encode_state(Path(), state), Describer(state.network, state.loss, state.optimizer)
        with _report_as_unsavable():
            copy = decode_state(archive, describer.custom_objects)
        validate_rebuilt_copy(state.network, state.loss, copy.network, copy.loss)


@contextmanager
def _report_as_unsavable() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UsageError(
            "The network cannot be saved, because it differs when it is rebuilt from its constructors' arguments: "
            f"{error.__cause__ or error}"
        ) from error


def _encode_model(path: Path, model: Model) -> Archive:
    network, parameters, arrays = model.network, model.network.list_parameters(), {}
    for index, parameter in enumerate(parameters):
        if isinstance(parameter, Weights):
            arrays[f"w{index}"] = parameter.value[:-1].reshape(*parameter.kernel_shape, -1)
            arrays[f"b{index}"] = parameter.value[-1]
        else:
            arrays[f"p{index}"] = parameter.value
    arrays |= _number_arrays("buffers", network.get_buffers())
    if model.scaling is not None:
        arrays["scaling"] = model.scaling
    if model.logit_offsets is not None:
        arrays["logit_offsets"] = model.logit_offsets
    loss_names = {loss_class: name for name, loss_class in LOSSES.items()}
    meta = {
        "network": describe_for_saving(network),
        "arch": format_spec(network.layers[:-1]),
        "loss": loss_names.get(type(model.loss)) or describe_for_saving(model.loss),
        "custom_attributes": get_custom_attributes([*network.list_layers(), model.loss]),
        "sharpness": model.inverse_temperature,
        "logit_scale": model.logit_scale,
    }
    if short_form := find_short_form(network):
        meta |= {"activation": short_form.activation, "conv": format_value(short_form.conv)}
    return Archive(path, {"format": FORMAT} | meta | _encode_data_info(model.data_info) | model.provenance, arrays)


def load_model(path: Path, custom_objects: CustomObjects) -> Model:
    return decode_model(read_archive(path), custom_objects)


def decode_model(archive: Archive, custom_objects: CustomObjects) -> Model:
    if archive.is_checkpoint:
        raise CorruptFileError(f"{archive.path} is not a model")
    with archive.convert_decoding_errors():
        meta = migrations.migrate_model(archive.meta, archive.arrays)
        data_info, provenance = _decode_data_info(meta), {key: meta[key] for key in PROVENANCE_KEYS if key in meta}
        network: Sequential = rebuild_component(meta["network"], Sequential, custom_objects)
        loss = LOSSES[name]() if (name := meta["loss"]) in LOSSES else rebuild_component(name, Loss, custom_objects)
        seed = meta["settings"]["seed"] if meta["custom_attributes"] else 0
        _restore_network(network, [loss], meta, get_input_shape(data_info.schema), seed, data_info)
        for index, parameter in enumerate(network.list_parameters()):
            if isinstance(parameter, Weights):
                weights = archive.get_array(f"w{index}", (*parameter.kernel_shape, parameter.output_count))
                biases = archive.get_array(f"b{index}", (parameter.output_count,))
                parameter.value = np.vstack([weights.reshape(-1, len(biases)), biases], dtype=np.float32)
            else:
                parameter.value = archive.get_array(f"p{index}", parameter.shape)
        network.set_buffers(archive.get_matching_arrays("buffers", network.get_buffers()))
        scaling_shape = 2, math.prod(data_info.schema.shape), 1
        scaling = archive.get_optional_array("scaling", scaling_shape)
        inverse_temperature, logit_scale = _decode_factor(meta, "sharpness"), _decode_factor(meta, "logit_scale")
        offsets = archive.get_optional_array("logit_offsets", (len(data_info.classes),))
    return Model(network, loss, data_info, inverse_temperature, provenance, scaling, logit_scale or 1.0, offsets)


def save_checkpoint(path: Path, state: TrainingState) -> None:
    write_archive(*_encode_state(path, state))


def _encode_state(path: Path, state: TrainingState) -> Archive:
    network, origin = state.network, state.origin
    meta = {
        "format": FORMAT,
        "settings": state.config.as_json(),
        "facts": _encode_data_info(state.data_info),
        "origin": {
            "command": origin.command,
            "versions": origin.versions,
            "preset_values": origin.preset_values,
            "is_rate_auto": origin.is_learning_rate_auto,
        },
        "custom_attributes": get_custom_attributes([*network.list_layers(), state.loss, state.optimizer]),
        "batch_size": state.batch_size,
        "epoch_size": state.epoch_size,
        "shard_count": state.shard_count,
        "position": state.position,
        "loss_sum": state.loss_sum,
        "best_epoch": state.best_epoch,
        "seconds": state.seconds,
        "stopped_early": state.stopped_early,
        "sharpness": state.inverse_temperature,
        "is_finished": state.is_finished,
        "test_error": state.test_error,
        "decay_factor": state.decay_factor,
        "fold_errors": state.fold_errors,
    }
    optional = {
        "projection": state.projection,
        "scaling": state.scaling,
        "difficulty": state.difficulty,
        "order": state.order,
        "validation_curve": state.validation_curve,
        "class_offsets": state.class_offsets,
    }
    arrays: dict[str, Any] = {name: values for name, values in optional.items() if values is not None}
    values, parameter_count = network.get_arrays(), len(state.optimizer_state)
    arrays |= _number_arrays("weights", values[:parameter_count]) | _number_arrays("buffers", values[parameter_count:])
    for index, optimizer_state in enumerate(state.optimizer_state):
        arrays |= {f"slots.{index}.{name}": values for name, values in optimizer_state.items()}
    # The history is an array, so that a long one is fast to save. NaN marks a value that was not measured.
    missing = (None,) * len(network.list_parameter_groups())
    history = np.array([(*metrics[:-1], *(metrics.gradients or missing)) for metrics in state.history], np.float64)
    arrays["history"] = history.reshape(-1, HISTORY_COLUMNS + len(missing))
    arrays |= _number_arrays("best", state.best_arrays) | _number_arrays("initial", state.initial_arrays)
    meta["python_scalars"] = [name for name, values in arrays.items() if type(values) in (bool, int, float)]
    return Archive(path, meta, {name: to_numpy(values) for name, values in arrays.items()})


def decode_state(archive: Archive, custom_objects: CustomObjects | None) -> TrainingState:
    """With None as `custom_objects`, only the settings and the history are decoded, and the network is empty."""
    if not archive.is_checkpoint:
        raise CorruptFileError(f"{archive.path} is not a checkpoint")
    with archive.convert_decoding_errors():
        meta, history = migrations.migrate_checkpoint(archive.meta, archive.arrays)
        if keys := [key for key, expected_type in SCALAR_TYPES.items() if not isinstance(meta[key], expected_type)]:
            raise ValueError(f"{keys[0]} is of the wrong type")
        origin = meta["origin"]
        state = TrainingState(
            config=TrainingConfig(**{name: meta["settings"][name] for name in OPTIONS}),
            data_info=_decode_data_info(meta["facts"]),
            origin=Origin(origin["command"], origin["versions"], origin["preset_values"], origin["is_rate_auto"]),
            batch_size=meta["batch_size"],
            epoch_size=meta["epoch_size"],
            network=Sequential([]),
            loss=CrossEntropy(),
            optimizer=SGD(),
            shard_count=meta["shard_count"],
            order=archive.arrays.get("order"),
            position=meta["position"],
            loss_sum=meta["loss_sum"],
            history=_decode_history(history),
            best_epoch=meta["best_epoch"],
            seconds=meta["seconds"],
            stopped_early=meta["stopped_early"],
            inverse_temperature=_decode_factor(meta, "sharpness"),
            is_finished=meta["is_finished"],
            test_error=meta["test_error"],
            fold_errors=list(map(float, meta["fold_errors"])),
        )
        state.class_offsets = archive.get_optional_array("class_offsets", (len(state.data_info.classes),))
        _validate_progress(state)
        if custom_objects is not None:
            _restore_components(
                state, archive, meta, ComponentFactory(state.config, UserObjects({}, custom_objects), state.data_info)
            )
    return state


def load_latest_checkpoint(
    directory: RunDirectory, custom_objects: CustomObjects | None
) -> tuple[TrainingState, list[Path]]:
    """Return the newest valid state, and the corrupt checkpoints that were skipped."""
    corrupt_paths: list[Path] = []
    for path in reversed(directory.list_checkpoints()):
        try:
            return decode_state(read_archive(path), custom_objects), corrupt_paths
        except FileNotFoundError:  # a live run has pruned it since the listing
            return load_latest_checkpoint(directory, custom_objects)
        except CorruptFileError as error:
            logger.warning(f"{error}. Looking for an earlier checkpoint.")
            corrupt_paths.append(path)
    raise UserError(
        f"{directory.path} has no good checkpoint. Restore one from a backup, or train with another --run.\n"
        "To discard this run, add --restart to the command that started it."
    )


def _number_arrays(prefix: str, arrays: Sequence[Array]) -> dict[str, Array]:
    return {f"{prefix}.{index}": values for index, values in enumerate(arrays)}


def _restore_components(
    state: TrainingState, archive: Archive, meta: dict[str, Any], factory: ComponentFactory
) -> None:
    """Every array must have the shape that the settings imply."""
    schema, input_shape = state.data_info.schema, get_input_shape(state.data_info.schema)
    if "projection" in archive.arrays:
        input_shape = archive.arrays["projection"].shape[1:]
        state.projection = archive.get_array("projection", (math.prod(schema.shape) + 1, *input_shape))
    if not schema.image_shape:
        state.scaling = archive.get_array("scaling", (2, *input_shape, 1))
    if state.config.hard_share:
        state.difficulty = archive.get_array("difficulty", (archive.arrays["difficulty"].size,))

    state.network = network = factory.create_network(len(state.data_info.classes))
    state.loss, state.optimizer = factory.create_loss(), factory.create_optimizer()
    state.set_decay_factor(_decode_factor(meta, "decay_factor") or 1.0)
    _restore_network(network, [state.loss, state.optimizer], meta, input_shape, state.config.seed, state.data_info)
    for index, parameter in enumerate(network.list_parameters()):
        parameter.value = archive.get_array(f"weights.{index}", parameter.shape)
        # A user's optimizer may add state after create_state.
        prefix, initial = f"slots.{index}.", state.optimizer.create_state(parameter)
        shapes: dict[str, Shape | None] = {key[len(prefix) :]: None for key in archive.arrays if key.startswith(prefix)}
        shapes |= {name: np.shape(values) or None for name, values in initial.items()}
        arrays = {name: archive.get_array(prefix + name, shapes[name], "fiub") for name in shapes}
        scalars = {name: arrays[name].item() for name in arrays if prefix + name in meta["python_scalars"]}
        state.optimizer_state.append(arrays | scalars)
    network.set_buffers(archive.get_matching_arrays("buffers", network.get_buffers()))
    if state.best_epoch:
        state.best_arrays = archive.get_matching_arrays("best", network.get_arrays())
    if state.data_info.split and state.data_info.split.is_cross_validated:
        state.initial_arrays = archive.get_matching_arrays("initial", network.get_arrays())
        epoch_count = len(archive.arrays.get("validation_curve", ()))
        state.validation_curve = archive.get_optional_array("validation_curve", (epoch_count, 2))


def _restore_network(
    network: Sequential, others: list[Component], meta: dict[str, Any], shape: Shape, seed: int, data_info: DatasetInfo
) -> None:
    build_network(network, shape, create_rng(seed, Purpose.BUILD))
    set_custom_attributes([*network.list_layers(), *others], meta["custom_attributes"])
    if network.shapes[-1] != (len(data_info.classes),):
        raise ValueError("the output layer does not match the classes")


def _encode_data_info(data_info: DatasetInfo) -> dict[str, Any]:
    schema = data_info.schema
    return {
        "source": data_info.source,
        "fingerprint": data_info.fingerprint,
        "classes": data_info.classes,
        "class_names": data_info.class_names,
        "layout": data_info.layout and dict(zip(migrations.LAYOUT_KEYS, data_info.layout, strict=True)),
        "digits": bool(data_info.layout),
        "twins_together": data_info.group_duplicates,
        "image_shape": schema.image_shape,
        "columns": schema.columns,
        "label": schema.label,
        "ink": schema.pixel_scaling,
        "levels": schema.value_range,
        "schema": None if schema.is_legacy else _encode_schema(schema),
        "split": data_info.split and dict(zip(SPLIT_KEYS, data_info.split, strict=True)),
    }


def _encode_schema(schema: InputSchema) -> dict[str, Any]:
    """Return the keys that releases up to 0.3.0 did not write."""
    encodings = [
        {"column": column, "categories": categories, "date_order": date_order, "has_time": has_time, "offset": offset}
        for column, (categories, date_order, has_time, offset) in schema.encodings.items()
    ]
    return {
        "identifier": schema.identifier,
        "unused_columns": schema.unused_columns,
        "column_roles": schema.column_roles,
        "decimal_separator": schema.decimal_separator,
        "encodings": encodings,
        "fill_values": schema.fill_values,
        "feature_ranges": schema.feature_ranges,
        "detects_polarity": schema.detects_polarity,
        "min_peak": schema.min_peak,
        "standardization": schema.standardization,
        "transposed": schema.is_transposed,
        "channels_first": schema.is_channels_first,
    }


def _decode_schema(meta: dict[str, Any]) -> InputSchema:
    schema = InputSchema(
        meta["image_shape"], meta["columns"], meta["label"], pixel_scaling=meta["ink"], value_range=meta["levels"]
    )
    if (stored := meta.get("schema")) is None:
        return replace(schema, detects_polarity=schema.pixel_scaling == "contrast", is_legacy=True)
    encodings = {
        item["column"]: ColumnEncoding(item["categories"], item["date_order"], item["has_time"], float(item["offset"]))
        for item in stored["encodings"]
    }
    return replace(
        schema,
        identifier=stored["identifier"],
        unused_columns=list(map(str, stored["unused_columns"])),
        column_roles=stored["column_roles"],
        decimal_separator=stored["decimal_separator"],
        encodings=encodings,
        fill_values=stored["fill_values"],
        feature_ranges=stored["feature_ranges"],
        detects_polarity=bool(stored["detects_polarity"]),
        min_peak=stored["min_peak"] and float(stored["min_peak"]),
        standardization=stored["standardization"],
        is_transposed=bool(stored["transposed"]),
        is_channels_first=bool(stored["channels_first"]),
    )


def _is_valid_schema(schema: InputSchema) -> bool:
    def has_shape(values: Any, *shape: int) -> bool:
        return values is None or (np.shape(values) == shape and bool(np.isfinite(np.array(values, float)).all()))

    size, encodings = math.prod(schema.shape), schema.encodings
    categories = [category for encoding in encodings.values() for category in encoding.categories or ()]
    return (
        all(type(text) is str for text in [*schema.columns, *categories, schema.label or "", schema.identifier or ""])
        and all(type(side) is int and side > 0 for side in schema.shape)
        and (not schema.image_shape or (len(schema.shape) > 1 and schema.shape[2:] in ((), (3,))))
        and (schema.is_color or not schema.is_channels_first)
        and not (schema.is_color and (schema.is_transposed or schema.pixel_scaling in ("contrast", "format 1")))
        and (not schema.is_transposed or schema.shape == schema.shape[::-1])
        and set(schema.column_roles) <= set(COLUMN_ROLES)
        and schema.decimal_separator in (None, ".", ",")
        and all(column in range(len(schema.columns)) for column in encodings)
        and all(encoding.date_order in (None, "ymd", "dmy", "mdy") for encoding in encodings.values())
        and schema.pixel_scaling in PIXEL_SCALINGS
        and (schema.value_range is not None or schema.pixel_scaling not in ("range", "fixed"))
        and has_shape(schema.value_range, 2)
        and has_shape(schema.fill_values, size)
        and has_shape(schema.feature_ranges, 2, size)
        and has_shape(schema.standardization, 2, size)
    )


def _decode_data_info(meta: dict[str, Any]) -> DatasetInfo:
    schema = _decode_schema(meta)
    layout = meta["layout"] and DigitLayout(*(meta["layout"][key] for key in migrations.LAYOUT_KEYS))
    source, fingerprint, classes, names = meta["source"], meta["fingerprint"], meta["classes"], meta["class_names"]
    is_valid = (
        all(type(text) is str for text in [source, fingerprint, *names])
        and set(map(type, classes)) in ({int}, {str})
        and 1 < len(set(classes)) == len(classes) == len(names)
        and _is_valid_schema(schema)
        and all(0 <= value <= 1 for value in layout or ())
    )
    if not is_valid:
        raise ValueError("its description of the data is invalid")
    split = _decode_split(meta["split"], len(classes)) if meta.get("split") is not None else None
    return DatasetInfo(source, fingerprint, classes, names, layout, schema, meta["twins_together"], split)


def _decode_split(stored: dict[str, Any], class_count: int) -> SplitRecord:
    split = SplitRecord(*(stored[key] for key in SPLIT_KEYS))
    is_valid = (
        all(type(stored[key]) is expected_type for key, expected_type in SPLIT_KEYS.items())
        and all(type(count) is int and count >= 0 for count in [*split.class_counts, *split[:4]])
        and len(split.class_counts) == class_count
        and split.fold <= split.fold_count
        and split.scored_count > 0
        and re.fullmatch("(?:[0-9a-f]{8})+", split.row_hashes)
    )
    if not is_valid:
        raise ValueError("its description of the splits is invalid")
    return split


def _decode_factor(meta: dict[str, Any], key: str) -> float | None:
    if meta[key] is not None and not meta[key] > 0:
        raise ValueError(f"{key} is not positive")
    return None if meta[key] is None else float(meta[key])


def _decode_history(history: Array) -> list[EpochMetrics]:
    if np.isinf(history).any() or np.isnan(history[:, :2]).any():
        raise ValueError("history holds values that are not finite")
    rows: list[Any] = [[None if math.isnan(value) else value for value in row] for row in history.tolist()]
    norms = [() if None in row[HISTORY_COLUMNS:] else tuple(row[HISTORY_COLUMNS:]) for row in rows]
    return [EpochMetrics._make([int(row[0]), *row[1:HISTORY_COLUMNS], n]) for row, n in zip(rows, norms, strict=True)]


def _validate_progress(state: TrainingState) -> None:
    validate_options(state.origin.preset_values)
    order = state.order
    is_valid = (
        0 <= state.position < state.epoch_size
        and 0 < (1 if state.shard_count is None else state.shard_count) <= state.batch_size
        and state.position % state.batch_size == state.epoch_size % state.batch_size == 0
        and (state.position == 0 if order is None else order.shape == (state.epoch_size,) and order.dtype.kind == "i")
        and [metrics.epoch for metrics in state.history] == list(range(1, state.epoch + 1))
        and all(metrics.seconds >= 0 for metrics in state.history)
        and 0 <= (state.best_epoch or 0) <= state.epoch <= state.config.epochs
        and (state.is_done or not state.is_finished)
        and state.config.lr is not None
    )
    if not is_valid:
        raise ValueError("its position in the run is invalid")

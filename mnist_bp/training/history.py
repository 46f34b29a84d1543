"""The metrics of each epoch. `status` imports this module, so it must not import NumPy."""

from typing import NamedTuple

from mnist_bp.utils.text import format_duration, format_percent


class EpochMetrics(NamedTuple):
    """The field names are public, and their order is that of a checkpoint's history."""

    epoch: int
    loss: float  # on the augmented samples, as they were trained on
    validation_error: float | None
    learning_rate: float
    seconds: float  # of training, since the run began
    training_error: float | None = None  # without augmentation, at the end of the epoch
    validation_loss: float | None = None
    gradients: tuple[float, ...] = ()  # the norm of each layer's, starting at the first layer

    def format_summary(self, epochs: int) -> str:
        is_validated = self.validation_error is not None
        name, error = ("validation", self.validation_error) if is_validated else ("training", self.training_error)
        metrics = f"loss {self.loss:.4f}  {name} error {format_percent(error)}  {format_duration(self.seconds)}"
        return f"epoch {self.epoch}/{epochs}  {metrics}"

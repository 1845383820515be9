"""What a user can choose about a segmentation."""

from typing import Literal, Self

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from napari_fedcell.models.model import ModelInfo
from napari_fedcell.utils.storage import Device, Settings

MIN_DIAMETER_PIXELS = 4.0
MAX_DIAMETER_PIXELS = 1000.0

VolumeMethod = Literal["orthogonal", "stitch"]


class SegmentSettings(Settings):
    diameter: float | Literal["auto"] = "auto"
    """The typical cell's size in pixels: the diameter of a disc of its area."""
    channels: tuple[int | str, ...] = Field(default=(), max_length=2)
    """The cell channel, then the nuclear one, by index or name."""
    flow_threshold: float = Field(default=0.4, ge=0)
    """Drop a cell whose outline disagrees with the predicted flows by more than this. 0 keeps all."""
    cell_threshold: float = 0.0
    """The logit above which a pixel belongs to a cell. Lower gives more and larger cells."""
    min_size: int = Field(default=15, ge=0)
    """Drop cells of fewer pixels."""
    device: Device = "auto"
    # At their defaults these two are not serialised, so the recipe of a batch of release 0.1.0 still matches.
    volume: VolumeMethod | Literal["auto"] = Field(default="auto", exclude_if=lambda value: value == "auto")
    """How a Z-stack is segmented. "auto" selects by its plane spacing and depth."""
    project: Literal["max"] | None = Field(default=None, exclude_if=lambda value: value is None)
    """Segment this projection along Z, and not the stack."""

    def adapt_to_model(self, model: ModelInfo) -> Self:
        """For a scale-invariant network, "auto" does not rescale, as in Cellpose 4."""
        is_unscaled = model.get_architecture().is_scale_invariant and self.diameter == "auto"
        return self.model_copy(update={"diameter": model.diameter}) if is_unscaled else self

    @field_validator("diameter", mode="before")
    @classmethod
    def _check_diameter(cls, value: str | float) -> str | float:
        try:
            if MIN_DIAMETER_PIXELS <= float(value) <= MAX_DIAMETER_PIXELS:
                return float(value)
        except (TypeError, ValueError):
            if str(value).strip().lower() == "auto":
                return "auto"
        raise PydanticCustomError(
            "diameter",
            f"give 'auto' or {MIN_DIAMETER_PIXELS:g} to {MAX_DIAMETER_PIXELS:g} pixels, not '{value}'",
        )

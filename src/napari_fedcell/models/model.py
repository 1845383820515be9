"""A model in memory and its file: safetensors, with the description in the metadata."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, model_validator
from safetensors import SafetensorError

from napari_fedcell.errors import InvalidContentError
from napari_fedcell.models.architectures.base import Architecture
from napari_fedcell.models.architectures.registry import ARCHITECTURES, get_architecture
from napari_fedcell.utils.storage import Settings, VersionedRecord, write_bytes

Weights = dict[str, np.ndarray]
METADATA_KEY = "napari-fedcell"
DIGEST_KEY = "weights-sha256"
GREY_TRAINING_KEY = "colour_as_grey"


class LineageStep(Settings):
    """One event in a model's history. `parent` is the digest of the weights it started from."""

    kind: Literal["imported", "trained", "federated"]
    description: str
    parent: str | None = None
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    scores: dict[str, float] = Field(default_factory=dict)
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """Of the training, or the federation's plan."""


class ModelInfo(VersionedRecord):
    """What a model file says about its weights."""

    name: str
    architecture: str = Field(default="cellpose-unet", pattern=r"^[a-z0-9-]{1,40}$")
    """The name of an `Architecture` for cells; other tasks name their own networks."""
    widths: tuple[PositiveInt, ...] = ()
    diameter: float = Field(default=30.0, ge=4, le=200)
    """The cell size in pixels that the network works at; images are rescaled to it."""
    trained_diameter: PositiveFloat | None = None
    """The cell size in the images that it last learned from, where the search for a diameter starts."""
    channels: tuple[int | str, ...] = ()
    """The channels that it last learned from, used when the user names none."""
    learned: tuple[int, ...] = Field(default=(), exclude=True)
    """Checksums of its training images. Never serialised: `training_record` keeps them in the lab."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """For other tasks than cells: what shapes the network and prepares its input."""
    lineage: tuple[LineageStep, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _migrate_grey_training(cls, fields: Any) -> Any:
        """Record that release 0.1.0, the only one that stored `learned`, trained on RGB images as grey."""
        if not (isinstance(fields, dict) and fields.get("learned") and fields.get("channels") == []):
            return fields
        # Every step is marked, because a resumed federation replaces the last one.
        steps = map(LineageStep.model_validate, fields.get("lineage", ()))
        lineage = [
            step.model_copy(update={"settings": step.settings | {GREY_TRAINING_KEY: True}}) for step in steps
        ]
        return fields | {"lineage": lineage}

    @property
    def reads_colour_as_grey(self) -> bool:
        """Whether the model, or an ancestor, learned from the grey values of images with two stains."""
        return any(step.settings.get(GREY_TRAINING_KEY) for step in self.lineage)

    @property
    def is_for_cells(self) -> bool:
        return self.architecture in ARCHITECTURES

    def get_architecture(self) -> Architecture:
        """Raises `FedcellError` for a model of another task than cells."""
        return get_architecture(self.architecture)

    @classmethod
    def from_metadata(cls, metadata: dict[str, str] | None, source: object) -> Self:
        if not metadata or METADATA_KEY not in metadata:
            raise InvalidContentError(f"{source} is a safetensors file, but not a napari-fedcell model.")
        return cls.from_json(metadata[METADATA_KEY], source)


def is_running_statistic(name: str) -> bool:
    """Whether a weight is a running statistic of a normalisation layer, which no optimiser may touch."""
    return name.endswith((".running_mean", ".running_var"))


def _convert_to_float32(weights: Weights) -> Weights:
    return {name: weights[name].astype(np.float32, copy=False) for name in sorted(weights)}


@dataclass(frozen=True, eq=False)
class Model:
    """A description and float32 weights by parameter name. Treat the arrays as read-only."""

    info: ModelInfo
    weights: Weights

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the weights, which does not change when the model is renamed."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()

    def derive_model(self, weights: Weights, step: LineageStep, **changes: Any) -> "Model":
        """The model that `step` made from this one."""
        step = step.model_copy(update={"parent": step.parent or self.digest})
        return Model(self.info.model_copy(update={"lineage": (*self.info.lineage, step)} | changes), weights)

    def validate_weights(self, source: object) -> Self:
        """Reject weights that do not fit the architecture or are not finite."""
        if self.info.is_for_cells:
            self.info.get_architecture().validate_weights(self, source)
        for name, array in self.weights.items():
            if not np.isfinite(array).all() or (name.endswith(".running_var") and (array < 0).any()):
                raise InvalidContentError(f"{source} is damaged: '{name}' holds impossible values.")
        return self

    def verify_digest(self, expected: str, source: object) -> Self:
        if self.digest != expected:
            raise InvalidContentError(
                f"{source} is damaged: its weights have the digest {self.digest[:12]}, expected "
                f"{expected[:12]}. Restore the file from a copy, or choose another model."
            )
        return self

    def to_bytes(self) -> bytes:
        weights = {name: np.ascontiguousarray(array) for name, array in self.weights.items()}
        digest = Model(self.info, _convert_to_float32(weights)).digest
        metadata = {METADATA_KEY: self.info.model_dump_json(), DIGEST_KEY: digest}
        return safetensors.numpy.save(weights, metadata)

    @classmethod
    def from_bytes(cls, content: bytes, source: object) -> Self:
        try:
            stored = safetensors.numpy.load(content)
        except (SafetensorError, KeyError) as error:
            raise InvalidContentError(f"{source} is damaged or incomplete ({error}).") from error
        # safetensors gives the metadata of files only, not of bytes.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        info = ModelInfo.from_metadata(header.get("__metadata__"), source)
        model = cls(info, _convert_to_float32(stored)).validate_weights(source)
        if expected := header["__metadata__"].get(DIGEST_KEY):
            return model.verify_digest(expected, source)
        for name, array in model.weights.items():  # 0.1.0 wrote no digest; an interrupted copy leaves zeros
            if name.endswith(".running_var") and not array.any():
                raise InvalidContentError(f"{source} is damaged: '{name}' holds only zeros.")
        return model

    def write_file(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())

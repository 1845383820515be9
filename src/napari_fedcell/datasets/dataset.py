"""Labelled samples of any task, with what splitting needs to know about them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from napari_fedcell.image.image import Channels

SampleT = TypeVar("SampleT")
"""A task's own type for the pixels and labels of one sample."""


@dataclass(frozen=True)
class Exclusion:
    """Why a sample must not be used. Reports group samples by `category`."""

    category: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.category}: {self.detail}" if self.detail else str(self.category)


@dataclass(frozen=True, eq=False)
class Sample(Generic[SampleT]):
    """One labelled image, scan or tile.

    Attributes
    ----------
    data
        Its pixels and labels. None if it was excluded before it was read.
    digest, label_digest
        Of the pixels alone and the labels alone. `digest` finds an image in both training and test data.
    source
        The patient, or the image that it was cropped from. A split never divides a source.
    file_name
        The file or stack that it is part of.
    category
        Its class, by which splits are stratified.
    """

    name: str
    data: SampleT
    digest: str
    label_digest: str
    site: str = ""
    source: str = ""
    file_name: str = ""
    category: str = ""
    exclusion: Exclusion | None = None

    @property
    def exclusion_reason(self) -> str:
        """For display. Empty if the sample is usable."""
        return str(self.exclusion or "")

    @property
    def exclusion_category(self) -> str:
        return str(self.exclusion.category) if self.exclusion else ""


@dataclass(frozen=True)
class Dataset(Generic[SampleT]):
    """The usable samples of a directory, warnings about the others, and the channels that were read."""

    samples: Sequence[Sample[SampleT]]
    warnings: Sequence[str] = ()
    channels: Channels = ()


def create_excluded_sample(name: str, exclusion: Exclusion) -> Sample:
    return Sample(name, None, "", "", exclusion=exclusion)


def compute_pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()

"""The key of an image plane, and its annotation."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from pydantic import Field

from napari_fedcell.image.outlines import fill_polygons
from napari_fedcell.utils.storage import Settings

Polygon = tuple[tuple[float, float], ...]
"""(y, x) vertices in pixels."""


class AnnotationStatus(StrEnum):
    """How much of a plane's labels a person has reviewed."""

    NEW = "new"
    PREDICTED = "predicted"
    DRAFT = "draft"
    REGIONS = "regions"
    FINISHED = "finished"


TRAINABLE_STATUSES = (AnnotationStatus.REGIONS, AnnotationStatus.FINISHED)


class PlaneKey(Settings):
    """One plane of one image file."""

    file: str = Field(pattern=r"^[^/]+$")
    scene: int = 0
    t: int = 0
    z: int = 0

    @property
    def name(self) -> str:
        indices = {"s": self.scene, "t": self.t, "z": self.z}
        return self.file + "".join(f"_{axis}{index}" for axis, index in indices.items() if index)


@dataclass(frozen=True)
class Annotation:
    """The labels of one plane and their review status.

    Attributes
    ----------
    labels : ndarray, shape (Y, X)
        0 is background.
    status : AnnotationStatus
    regions : tuple of Polygon
        The reviewed regions. They apply only with the status `REGIONS`.
    erased : ndarray of bool, shape (Y, X), optional
        The pixels from which a person removed a label; None if that was not recorded.
    """

    labels: np.ndarray
    status: AnnotationStatus = AnnotationStatus.NEW
    regions: tuple[Polygon, ...] = ()
    erased: np.ndarray | None = None

    @property
    def is_partial(self) -> bool:
        """Whether a model may add cells. Without `erased`, it would restore those that a draft deleted."""
        if self.status == AnnotationStatus.DRAFT:
            return self.erased is not None
        return self.status == AnnotationStatus.REGIONS

    def compute_protected_mask(self) -> np.ndarray:
        """The pixels that no prediction may change."""
        protected = self.labels > 0
        if self.erased is not None:
            protected |= self.erased
        if self.status == AnnotationStatus.REGIONS:
            protected |= fill_polygons(self.regions, self.labels.shape)
        return protected

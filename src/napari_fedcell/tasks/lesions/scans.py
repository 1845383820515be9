"""NIfTI scans and their masks. In memory they are axial (superior, anterior, right) for any file."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import write_atomically

NIFTI_SUFFIXES = (".nii", ".nii.gz")
MAX_VOXELS = 200_000_000
MAX_EXTENT_MM = 2000
MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's codes for metres and microns
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_AXIAL = orientations.axcodes2ornt("SAR")


@dataclass(frozen=True, eq=False)
class Scan:
    voxels: np.ndarray
    header: Any
    """The file's header, which maps voxels to world coordinates."""

    @property
    def _axial_transform(self) -> np.ndarray:
        return orientations.ornt_transform(orientations.io_orientation(_get_affine_mm(self.header)), _AXIAL)

    @property
    def affine(self) -> np.ndarray:
        """From axial indices to millimetres."""
        return _get_affine_mm(self.header) @ orientations.inv_ornt_aff(
            self._axial_transform, self.header.get_data_shape()[:3]
        )

    @property
    def spacing(self) -> np.ndarray:
        return nibabel.affines.voxel_sizes(self.affine)

    def compute_volume_ml(self, mask: np.ndarray) -> float:
        return np.count_nonzero(mask) * abs(np.linalg.det(self.affine)) / 1000

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        """Write an axial mask on the file's own grid, with its geometry and no other header field."""
        inverse_transform = orientations.ornt_transform(
            _AXIAL, orientations.io_orientation(_get_affine_mm(self.header))
        )
        image = nibabel.Nifti1Image(
            orientations.apply_orientation((mask != 0).view(np.uint8), inverse_transform), None
        )
        for field in _GEOMETRY_FIELDS:
            image.header[field] = self.header[field]
        with write_atomically(path, suffix=".nii.gz") as temporary_path:
            image.to_filename(temporary_path)


def _get_affine_mm(header: Any) -> np.ndarray:
    return (
        np.diag([MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)] * 3 + [1])
        @ header.get_best_affine()
    )


def read_scan(path: Path) -> Scan:
    try:
        image: Any = nibabel.load(path, mmap=False)
        shape = _validate_shape(image, path)
        voxels = np.asarray(image.dataobj).reshape(shape)
        scan = Scan(voxels, image.header)
        spacing = scan.spacing
    except (OSError, EOFError, ValueError, KeyError, zlib.error, *_NIBABEL_ERRORS) as error:
        raise FedcellError(f"Cannot read {path} as a NIfTI scan: {' '.join(str(error).split())}") from error
    if voxels.dtype.kind == "f":
        voxels = np.nan_to_num(voxels.astype(np.float32), copy=False, posinf=0, neginf=0)
    voxels = np.ascontiguousarray(orientations.apply_orientation(voxels, scan._axial_transform))
    extent = (spacing * voxels.shape).max()
    if extent > MAX_EXTENT_MM:
        raise FedcellError(
            f"By its header, {path} is {extent:,.0f} mm across. Check its voxel size and unit."
        )
    return Scan(voxels, image.header)


_NIBABEL_ERRORS = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError)


def _validate_shape(image: Any, path: Path) -> tuple[int, ...]:
    shape = image.shape
    if len(shape) < 3 or math.prod(shape[3:]) != 1 or image.get_data_dtype().kind not in "iuf":
        raise FedcellError(
            f"{path} has the shape {shape} and is not one grey volume. Save the sequence to use on its own."
        )
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        raise FedcellError(f"{path} has {math.prod(shape):,} voxels; a scan has 1 to {MAX_VOXELS:,}.")
    return shape[:3]


def read_mask(path: Path, scan: Scan) -> np.ndarray:
    """Nonzero voxels are lesion. The file's orientation may differ from the scan's, but not its grid."""
    mask = read_scan(path)
    if mask.voxels.shape != scan.voxels.shape or not np.allclose(mask.affine, scan.affine, atol=0.01):
        raise FedcellError(
            f"{path} is not on the grid of its scan: their shape, spacing or position differs."
        )
    if mask.voxels.dtype.kind == "f" and (mask.voxels % 1).any():
        raise FedcellError(f"{path} holds fractions, so it is not a mask. Threshold it first.")
    return mask.voxels != 0

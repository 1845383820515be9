"""Convert a TIFF's stored samples to the grey or RGB values that they stand for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray
from napari_fedcell.io.formats.scene import Scene

COLOUR_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
_LAB_PHOTOMETRICS = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)
_JPEG_COMPRESSIONS = (6, 7, 33003, 33005, 33007, 34712, 34892)  # their decoders return RGB
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]])
_MAX_LOOKUP_TABLE_STEP = 8  # mean difference of consecutive entries, of 255


def convert_photometric(scene: Scene, page: tifffile.TiffPage, path: Path) -> Scene:
    """The scene in grey with black at zero, or in RGB."""
    photometric = page.photometric
    if photometric in _LAB_PHOTOMETRICS:
        raise FedcellError(f"{path} is in the L*a*b* colour space, which is not supported. Save it as RGB.")
    if photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return _apply_palette(scene, page, path)
    # ImageJ records an inverted lookup table as WhiteIsZero, and its stored values are the intensities.
    if (
        photometric == PHOTOMETRIC.MINISWHITE
        and not page.parent.is_imagej
        and "PhotometricInterpretation" in page.tags
    ):
        return _map_values(scene, partial(_invert_values, bit_count=page.bitspersample), path)
    if photometric == PHOTOMETRIC.SEPARATED and "S" in scene.axes and page.samplesperpixel >= 4:
        return _map_to_rgb(scene, _convert_cmyk, path)
    if photometric == PHOTOMETRIC.YCBCR and "S" in scene.axes and page.compression not in _JPEG_COMPRESSIONS:
        return _map_to_rgb(scene, _convert_ycbcr, path)
    return scene


def _apply_palette(scene: Scene, page: tifffile.TiffPage, path: Path) -> Scene:
    palette = np.asarray(page.colormap).T
    palette_8_bit = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    mean_step = np.abs(np.diff(palette_8_bit.astype(int), axis=0)).mean()
    # In a microscopy file a gradient is a display setting, and the stored values are the intensities.
    is_microscopy_file = page.parent.is_imagej or page.parent.is_ome or page.parent.is_lsm
    if "C" in scene.axes or (is_microscopy_file and mean_step < _MAX_LOOKUP_TABLE_STEP):
        return scene
    if page.bitspersample <= 8:
        palette = palette_8_bit
    stored = scene.data
    if (palette == palette[:, :1]).all():
        data = LazyArray(path, stored.shape, palette.dtype, lambda box: palette[:, 0].take(stored[box]))
        return replace(scene, data=data)

    def read_box(box: BoundingSlices) -> np.ndarray:
        return palette[:, box[-1]].take(stored[box[:-1]], axis=0)

    axes = scene.axes if "Y" in scene.axes else scene.axes[:-2] + "YX"
    return replace(scene, data=LazyArray(path, (*stored.shape, 3), palette.dtype, read_box), axes=axes + "S")


def _map_values(scene: Scene, convert: Callable[[np.ndarray], np.ndarray], path: Path) -> Scene:
    stored = scene.data
    return replace(scene, data=LazyArray(path, stored.shape, stored.dtype, lambda box: convert(stored[box])))


def _map_to_rgb(scene: Scene, convert: Callable[[np.ndarray], np.ndarray], path: Path) -> Scene:
    """`convert` maps samples (..., S) to RGB (..., 3), both scaled to the range 0 to 1."""
    stored = scene.data
    axis = scene.axes.index("S")
    is_integer = stored.dtype.kind in "ui"
    maximum = np.iinfo(stored.dtype.name).max if is_integer else 1

    def read_box(box: BoundingSlices) -> np.ndarray:
        samples = np.moveaxis(stored[(*box[:axis], slice(None), *box[axis + 1 :])], axis, -1)
        rgb = convert(samples / np.float32(maximum)).clip(0, 1)[..., box[axis]] * maximum
        return np.moveaxis(np.rint(rgb) if is_integer else rgb, -1, axis)

    shape = (*stored.shape[:axis], 3, *stored.shape[axis + 1 :])
    return replace(scene, data=LazyArray(path, shape, stored.dtype, read_box))


def _invert_values(values: np.ndarray, bit_count: int) -> np.ndarray:
    if values.dtype.kind == "u":
        return 2**bit_count - 1 - values
    return 1 - values if values.dtype.kind == "f" else ~values


def _convert_cmyk(samples: np.ndarray) -> np.ndarray:
    return (1 - samples[..., :3]) * (1 - samples[..., 3:4])


def _convert_ycbcr(samples: np.ndarray) -> np.ndarray:
    return (samples[..., :3] - (0, 128 / 255, 128 / 255)) @ _YCBCR_TO_RGB

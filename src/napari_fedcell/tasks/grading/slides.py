"""An H&E image or a whole slide as square tiles of tissue."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import openslide
import PIL.Image
from skimage.util import img_as_ubyte

from napari_fedcell.errors import FedcellError
from napari_fedcell.io import file_names
from napari_fedcell.io.formats.raster import MAX_RASTER_PIXELS
from napari_fedcell.io.readers import open_scene, read_image

TIFF_SUFFIXES = (".tif", ".tiff")
TILE_IMAGE_SUFFIXES = (*file_names.RASTER_SUFFIXES, *TIFF_SUFFIXES)
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms")
TILE_SIZE_PIXELS = 320
"""Larger tiles are downsampled to this size."""
MAX_SINGLE_TILE_SIZE_PIXELS = 2560  # a camera image is one tile, and a larger image is tiled
MAX_TILES = 250_000
OVERVIEW_SIZE_PIXELS = 2048
MIN_TISSUE_FRACTION = 0.5
MIN_SATURATION = 20  # so that Otsu's threshold does not split bare glass
MAX_SATURATION = 50  # nor a image that is all tissue


@dataclass(frozen=True, eq=False)
class SlideTiling:
    shape: tuple[int, int]
    """Of the full image, in pixels."""
    tile_shape: tuple[int, int]
    tile_positions: np.ndarray
    """The row and column of each tile with tissue."""
    overview: np.ndarray
    pixel_size: float | None
    read_tile: Callable[[int, int], np.ndarray]
    """RGB bytes of the tile at a row and column."""

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.shape[0] // self.tile_shape[0], self.shape[1] // self.tile_shape[1]


@contextmanager
def open_tiling(path: Path, tile_micrometres: float) -> Iterator[SlideTiling]:
    """Without a pixel size in the file, tiles are 320 px."""
    try:
        if path.suffix.lower() in SLIDE_SUFFIXES or _is_large_tiled_tiff(path):
            with openslide.OpenSlide(path) as slide:
                yield _tile_slide(slide, tile_micrometres, path)
            return
        pixels = _read_rgb_image(path)
        if max(pixels.shape) > MAX_SINGLE_TILE_SIZE_PIXELS:
            yield _tile_slide(openslide.ImageSlide(PIL.Image.fromarray(pixels)), tile_micrometres, path)
        else:
            shape = pixels.shape[0], pixels.shape[1]
            yield SlideTiling(
                shape, shape, np.zeros((1, 2), int), pixels, None, lambda *_: _resize_to_square(pixels)
            )
    except openslide.OpenSlideError as error:
        raise FedcellError(f"Cannot read the slide {path}: {error}.") from error


def _is_large_tiled_tiff(path: Path) -> bool:
    if path.suffix.lower() not in TIFF_SUFFIXES or not openslide.OpenSlide.detect_format(path):
        return False
    with openslide.OpenSlide(path) as slide:
        return max(slide.dimensions) > MAX_SINGLE_TILE_SIZE_PIXELS


def _read_rgb_image(path: Path) -> np.ndarray:
    image = read_image(path)
    if image.axes not in ("YXS", "YXC", "CYX") or len(image.channel_labels) < 3:
        raise FedcellError(f"{path} is not one colour image, as H&E tissue needs.")
    pixels = np.moveaxis(np.asarray(image.data), 0, -1) if image.axes == "CYX" else np.asarray(image.data)
    if pixels.dtype != np.uint8:  # a 12-bit camera fills few of 16 bits, and the brightest is glass
        pixels = img_as_ubyte((pixels[..., :3] / max(pixels[..., :3].max(), 1e-9)).clip(0, 1))
    return np.ascontiguousarray(pixels[..., :3])


def _resize_to_square(pixels: np.ndarray) -> np.ndarray:
    tile_size = min(max(pixels.shape[:2]), TILE_SIZE_PIXELS)
    return cv2.resize(pixels, (tile_size, tile_size), interpolation=cv2.INTER_AREA)


def _tile_slide(slide: openslide.AbstractSlide, tile_micrometres: float, path: Path) -> SlideTiling:
    stored_pixel_size = float(slide.properties.get(openslide.PROPERTY_NAME_MPP_X, 0))
    if (
        not stored_pixel_size and path.suffix.lower() in TIFF_SUFFIXES
    ):  # OpenSlide knows neither OME nor ImageJ
        stored_pixel_size = open_scene(path).pixel_size.get("X", 0)
    pixel_size = stored_pixel_size if 0.05 <= stored_pixel_size <= 10 else None  # any other is a print size
    width, height = slide.dimensions
    tile_size = min(round(tile_micrometres / pixel_size) if pixel_size else TILE_SIZE_PIXELS, width, height)
    row_count = height // tile_size
    column_count = width // tile_size
    if row_count * column_count > MAX_TILES:
        raise FedcellError(f"{path} would make over {MAX_TILES:,} tiles. Export a region of it.")
    if math.prod(slide.level_dimensions[-1]) > MAX_RASTER_PIXELS:
        raise FedcellError(
            f"{path} has over {MAX_RASTER_PIXELS // 10**6} megapixels and no pyramid. Save it with one."
        )
    overview = np.asarray(slide.get_thumbnail((OVERVIEW_SIZE_PIXELS, OVERVIEW_SIZE_PIXELS)))
    scale = tile_size * overview.shape[1] / width
    tissue = compute_tissue_mask(overview)[: math.ceil(row_count * scale), : math.ceil(column_count * scale)]
    tissue_fractions = cv2.resize(
        tissue.astype(np.float32), (column_count, row_count), interpolation=cv2.INTER_AREA
    )
    level = slide.get_best_level_for_downsample(tile_size / TILE_SIZE_PIXELS)
    level_size = round(tile_size / slide.level_downsamples[level])

    def read_tile(row: int, column: int) -> np.ndarray:
        region = slide.read_region(
            (int(column) * tile_size, int(row) * tile_size), level, (level_size, level_size)
        )
        on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", region.size, "white"), region)
        return _resize_to_square(np.asarray(on_white.convert("RGB")))

    return SlideTiling(
        (height, width),
        (tile_size, tile_size),
        np.argwhere(tissue_fractions >= MIN_TISSUE_FRACTION),
        overview,
        pixel_size,
        read_tile,
    )


def compute_tissue_mask(image: np.ndarray) -> np.ndarray:
    """Otsu's threshold on the saturation."""
    saturation = cv2.blur(cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[..., 1], (5, 5))
    threshold, _ = cv2.threshold(saturation, 0, 1, cv2.THRESH_OTSU)
    return saturation > np.clip(threshold, MIN_SATURATION, MAX_SATURATION)

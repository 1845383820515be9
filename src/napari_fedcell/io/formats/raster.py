"""PNG, JPEG, GIF and the like. Their DPI is a print size, so they never give a pixel size."""

from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageSequence

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import LazyArray
from napari_fedcell.io.formats.orientation import ORIENTATION_TAG, orient_scene
from napari_fedcell.io.formats.scene import UNKNOWN_AXIS, Scene, SceneLoaders

MAX_RASTER_PIXELS = 500_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "TGA")
_CONVERTED_MODES = ("P", "PA", "CMYK", "YCbCr")

# Pillow's own guard is below the size of a stitched plate scan; ours replaces it.
if PIL.Image.MAX_IMAGE_PIXELS is not None:
    PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS, MAX_RASTER_PIXELS)


def open_scenes(path: Path, as_labels: bool) -> SceneLoaders:
    return [("scene 0", lambda: _load_scene(path, as_labels))]


def _load_scene(path: Path, as_labels: bool) -> Scene:
    size_error = FedcellError(
        f"{path} has more than {MAX_RASTER_PIXELS // 10**6} megapixels, the limit for a format that must be "
        "decoded entirely. Save it as TIFF or OME-Zarr."
    )
    try:
        image = PIL.Image.open(path, formats=_FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise size_error from error
    with image:
        # The further frames of a camera's JPEG are previews.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if image.width * image.height * frame_count > MAX_RASTER_PIXELS:
            raise size_error
        if as_labels and image.format in ("JPEG", "MPO"):
            raise FedcellError(
                f"{path} is a JPEG, whose compression alters labels. Save masks as PNG or TIFF."
            )
        pixels = _decode_frames(image) if frame_count > 1 else _decode_image(image, path, as_labels)
        frame_axis = UNKNOWN_AXIS if frame_count > 1 else ""
        axes = (frame_axis + "YXS")[: pixels.ndim]
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    data = LazyArray(path, pixels.shape, pixels.dtype, pixels.__getitem__)
    return orient_scene(Scene(data, axes), orientation, path)


def _decode_image(image: PIL.Image.Image, path: Path, as_labels: bool) -> np.ndarray:
    if as_labels and image.mode == "P":
        return _decode_palette_labels(image)
    if image.format in ("PNG", "JPEG2000") and image.mode in ("RGB", "RGBA"):
        import imagecodecs  # Pillow would cut 16-bit colour down to 8 bits

        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        pixels = decode(path.read_bytes())
    else:
        pixels = np.array(image.convert("RGB") if image.mode in _CONVERTED_MODES else image)
    pixels = _remove_alpha(pixels, clear_transparent=as_labels)
    # GIF and WebP have no grey mode.
    return _collapse_grey(pixels) if image.format in ("GIF", "WEBP") and pixels.ndim == 3 else pixels


def _decode_frames(image: PIL.Image.Image) -> np.ndarray:
    frames = PIL.ImageSequence.Iterator(image)
    if image.mode.startswith("I"):
        return np.stack([np.array(frame) for frame in frames])
    return _collapse_grey(np.stack([np.array(frame.convert("RGB")) for frame in frames]))


def _collapse_grey(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0] if (rgb == rgb[..., :1]).all() else rgb


def _remove_alpha(pixels: np.ndarray, *, clear_transparent: bool) -> np.ndarray:
    if pixels.ndim == 2 or pixels.shape[-1] == 3:
        return pixels
    colour = pixels[..., :-1]
    opaque = pixels[..., -1:] > 0
    if clear_transparent and not opaque.all():
        # On a transparent background every opaque pixel is foreground, even a black one.
        is_black_paint = opaque & ~colour.any(axis=-1, keepdims=True)
        colour = np.where(is_black_paint, 1, colour * opaque)
    return colour[..., 0] if colour.shape[-1] == 1 else colour


def _decode_palette_labels(image: PIL.Image.Image) -> np.ndarray:
    """The palette indices. Programs that reorder a palette leave the black background at any index."""
    indices = np.array(image)
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    modal_index = int(np.argmax(image.histogram()))
    if modal_index == 0 or modal_index >= len(palette) or palette[modal_index].any() or not palette[0].any():
        return indices
    return np.select([indices == modal_index, indices == 0], [np.uint8(0), np.uint8(modal_index)], indices)

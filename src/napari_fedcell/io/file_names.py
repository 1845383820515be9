"""File-name conventions: image and annotation suffixes, and the NAME that joins the two."""

import re
from functools import lru_cache
from pathlib import Path

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".lsm", ".stk", ".svs", ".tf2", ".tf8", ".qptiff")
RASTER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp"),
    *(".jp2", ".j2k", ".jpx", ".jpf", ".pgm", ".ppm", ".pnm", ".tga"),
)
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, *RASTER_SUFFIXES, ".nd2", ".czi", ".lif", ".zarr")
# Image formats without a reader. `find_images` lists them, so that reading them reports each by name.
UNSUPPORTED_SUFFIXES = (
    *(".oib", ".oif", ".oir", ".vsi", ".ims", ".ics", ".dv", ".r3d", ".zvi", ".lof", ".flex", ".c01"),
    *(".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".nii", ".nrrd", ".mrc", ".dm3", ".dm4", ".fits"),
    *(".heic", ".heif", ".avif", ".jxl", ".jxr", ".psd", ".dng", ".cr2", ".nef", ".avi", ".mp4", ".mov"),
)
ROI_SUFFIXES = (".zip", ".roi")
OUTLINE_SUFFIXES = (*ROI_SUFFIXES, ".geojson")

_MASK_ENDING = re.compile(r"(_cp_masks|_masks?)$", re.IGNORECASE)
_OUTLINE_ENDING = re.compile(r"(_seg|_rois|[_-]?roiset)$", re.IGNORECASE)
_BY_PRODUCT_ENDING = re.compile(
    r"(?P<cellpose>_cp)?_(flows(_\d)?|dp|cellprob|outlines|(?<=_cp_)output|overlay|tracks)(_cp_masks)?$",
    re.IGNORECASE,
)


def get_stem(path: Path) -> str:
    """The file name without its suffix or `.ome`."""
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def get_image_name(path: str | Path) -> str:
    """The NAME of `NAME.ext`, `NAME_img.ext`, `NAME_masks.ext`, `NAME_seg.npy` and the like."""
    return _parse_image_name(path.name if isinstance(path, Path) else Path(path).name)


@lru_cache(maxsize=2**16)  # listing a plate asks for each name many times
def _parse_image_name(file_name: str) -> str:
    path = Path(file_name)
    ending = _MASK_ENDING if path.suffix.lower() in IMAGE_SUFFIXES else _OUTLINE_ENDING
    name = ending.sub("", get_stem(path))
    # Cellpose and QuPath append to the image's stem or full file name.
    if Path(name).suffix.lower() in IMAGE_SUFFIXES:
        name = Path(name).stem
    return re.sub(r"(_img)?(\.ome)?$", "", name, count=1, flags=re.IGNORECASE) or get_stem(path)


def get_annotation_kind(path: Path) -> str | None:
    """The ending that marks an annotation, such as "_masks" or ".geojson"; None for other files."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        match = _MASK_ENDING.search(get_stem(path))
        return match[1].lower() if match else None
    return suffix if suffix in OUTLINE_SUFFIXES or path.name.lower().endswith("_seg.npy") else None


def is_annotation(path: Path) -> bool:
    """Whether the file name denotes labels or outlines."""
    return get_annotation_kind(path) is not None


def is_plain_directory(path: Path) -> bool:
    """Whether `path` is a directory other than a Zarr store, which is one image."""
    return path.is_dir() and path.suffix.lower() != ".zarr"


def exclude_by_products(files: list[Path]) -> list[Path]:
    """Drop files such as `NAME_cp_flows.tif`, and `NAME_flows.tif` if NAME is among `files` too."""
    names = {get_image_name(file) for file in files}

    def is_by_product(file: Path) -> bool:
        match = _BY_PRODUCT_ENDING.search(get_stem(file))
        if match is None or file.suffix.lower() not in IMAGE_SUFFIXES:
            return False
        return bool(match["cellpose"]) or get_image_name(f"{match.string[: match.start()]}.tif") in names

    return [file for file in files if not is_by_product(file)]

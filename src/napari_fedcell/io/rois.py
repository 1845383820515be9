"""ImageJ ROIs: a `.roi` file, or the `.zip` of the ROI Manager."""

import re
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.outlines import Outline, check_file_size, trace_outlines
from napari_fedcell.io.prediction_marks import compute_archive_mark, is_cellpose_archive
from napari_fedcell.utils.storage import write_atomically

_AREA_TYPES = {ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED}
_EXPORTED_NAME = re.compile(r"label-(\d+)(-t\d+-z\d+)?")
# Segment types of java.awt.geom.PathIterator.
_MOVE = 0
_LINE = 1
_CLOSE = 4


def read_rois(path: Path, *, is_stack: bool = False) -> list[Outline]:
    """The ROIs that enclose an area. Points, lines and text are not cells."""
    rois = [ImagejRoi.frombytes(content) for content in _read_roi_contents(path)]
    areas = [roi for roi in rois if roi.roitype in _AREA_TYPES and not roi.text]
    if rois and not areas:
        raise FedcellError(f"{path} has only points and lines. Outline each cell with an area tool.")
    is_from_cellpose = is_cellpose_archive(path)
    outlines = []
    for roi in areas:
        is_pixel_chain = is_from_cellpose and _is_pixel_chain(roi)
        rings = _enclose_boundary_pixels(roi) if is_pixel_chain else _extract_rings(roi, path)
        match = _EXPORTED_NAME.fullmatch(roi.name)
        label = int(match[1]) if match else None
        # On a single plane, ImageJ's `position` is the displayed channel.
        stack_position = roi.position if is_stack and not roi.t_position else 0
        z_position = roi.z_position or stack_position
        outlines.append(Outline([rings], label, t=max(roi.t_position - 1, 0), z=max(z_position - 1, 0)))
    return outlines


def write_rois(path: str | Path, labels: Pixels, axes: str = "YX", *, is_prediction: bool = False) -> None:
    """Write a `.zip` for ImageJ's ROI Manager, with a ROI for each label in each plane."""
    with write_atomically(Path(path)) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for outline in trace_outlines(labels, axes):
            roi = _create_roi(outline, axes)
            archive.writestr(zipfile.ZipInfo(f"{roi.name}.roi"), roi.tobytes())
        if is_prediction:
            archive.comment = compute_archive_mark(archive).encode()


def _read_roi_contents(path: Path) -> list[bytes]:
    check_file_size(path.stat().st_size, path)
    if path.suffix.lower() == ".roi":
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        entries = [
            entry
            for entry in archive.infolist()
            if entry.filename.lower().endswith(".roi")
            and not PurePosixPath(entry.filename).name.startswith(".")
        ]
        if archive.infolist() and not entries:
            raise FedcellError(f"{path} holds no .roi files, so it is not from ImageJ's ROI Manager.")
        check_file_size(sum(entry.file_size for entry in entries), path)
        return [archive.read(entry) for entry in entries]


def _is_pixel_chain(roi: ImagejRoi) -> bool:
    """Whether the vertices are a closed chain of neighbouring pixels, which is how Cellpose traces a cell."""
    if roi.roitype != ROI_TYPE.FREEHAND or roi.subpixelresolution:
        return False
    points = np.asarray(roi.coordinates())
    return len(points) > 0 and np.abs(points - np.roll(points, 1, axis=0)).max() <= 1


def _enclose_boundary_pixels(roi: ImagejRoi) -> list[np.ndarray]:
    """The rings along the outer edges of a pixel chain. The chain as a polygon would lose half of them."""
    from scipy.ndimage import binary_fill_holes

    points = np.asarray(roi.coordinates(), int)
    origin = points.min(axis=0)
    columns, rows = (points - origin).T
    boundary = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    boundary[rows, columns] = True
    (outline,) = trace_outlines(binary_fill_holes(boundary).astype(np.uint8))
    return [ring + origin for polygon in outline.polygons for ring in polygon]


def _extract_rings(roi: ImagejRoi, path: Path) -> list[np.ndarray]:
    size = np.array([roi.right - roi.left, roi.bottom - roi.top])
    is_rounded = roi.roitype == ROI_TYPE.RECT and roi.rounded_rect_arc_size > 0
    if roi.roitype == ROI_TYPE.OVAL or is_rounded:
        corner = np.minimum(size, roi.rounded_rect_arc_size) if is_rounded else size
        return [np.array([roi.left, roi.top]) + _create_rounded_box(size, corner)]
    try:
        rings = [np.asarray(ring, float) for ring in roi.coordinates(multi=True)]
    except NotImplementedError as error:
        raise FedcellError(
            f"The ROI '{roi.name or roi.autoname}' in {path} has Bézier curves. Redraw it as a polygon."
        ) from error
    return [_interpolate_spline(rings[0])] if roi.options & ROI_OPTIONS.SPLINE_FIT else rings


def _create_rounded_box(size: np.ndarray, corner: np.ndarray) -> np.ndarray:
    """A box whose corners are the quarters of an ellipse of size `corner`."""
    angle = (np.arange(720) + 0.5) * np.pi / 360
    direction = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return (size + np.sign(direction) * (size - corner) + direction * corner) / 2


def _interpolate_spline(nodes: np.ndarray) -> np.ndarray:
    """The curve that ImageJ draws through a fitted outline, of which the file has only the nodes."""
    from scipy.interpolate import CubicSpline

    closed = np.vstack([nodes, nodes[:1]])
    knots = np.append(0, np.cumsum(np.sqrt(np.hypot(*np.diff(closed, axis=0).T)).clip(1e-3)))
    return CubicSpline(knots, closed, bc_type="periodic")(np.linspace(0, knots[-1], 20 * len(closed)))


def _create_roi(outline: Outline, axes: str) -> ImagejRoi:
    rings = [ring for polygon in outline.polygons for ring in polygon]
    name = f"label-{outline.label}" + (f"-t{outline.t}-z{outline.z}" if axes != "YX" else "")
    roi = ImagejRoi.frompoints(np.concatenate(rings), name=name)
    roi.roitype = ROI_TYPE.TRACED
    roi.right = roi.right - 1
    roi.bottom = roi.bottom - 1
    if axes != "YX":
        roi.t_position = outline.t + 1
        roi.z_position = outline.z + 1
        roi.position = 0 if len(axes) == 4 else outline.t + outline.z + 1
    if len(rings) > 1:
        # Holes and separate components make a composite ROI: a rectangle that carries a path.
        roi.multi_coordinates = np.concatenate([_encode_java_path(ring) for ring in rings])
        roi.roitype = ROI_TYPE.RECT
        roi.shape_roi_size = len(roi.multi_coordinates)
        roi.integer_coordinates = None
        roi.subpixel_coordinates = None
        roi.n_coordinates = 0
    return roi


def _encode_java_path(ring: np.ndarray) -> np.ndarray:
    steps = np.column_stack([[_MOVE] + [_LINE] * (len(ring) - 1), ring])
    return np.append(steps, _CLOSE).astype(np.float32)

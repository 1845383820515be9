"""GeoJSON as QuPath reads and writes it, in pixels of the full-resolution image."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.outlines import Outline, Polygon, check_file_size, trace_outlines
from napari_fedcell.io.prediction_marks import GEOJSON_MARK_KEY, compute_geometry_mark
from napari_fedcell.utils.storage import write_atomically

if TYPE_CHECKING:
    import pandas as pd

JsonObject = dict[str, Any]


def read_geojson(path: Path) -> list[Outline]:
    """The file's cells and detections or, if it has none, its annotations."""
    check_file_size(path.stat().st_size, path)
    document = json.loads(path.read_bytes())
    features = _flatten_features(
        document if isinstance(document, list) else document.get("features", [document])
    )
    areas = [
        feature
        for feature in features
        if _extract_polygons(_get_geometry(feature)) and not _is_region(feature)
    ]
    if features and not areas:
        raise FedcellError(f"{path} has no outlines of cells, only points, lines or regions.")
    detections = [feature for feature in areas if _get_object_type(feature) in ("cell", "detection")]
    return [_create_outline(feature) for feature in detections or areas]


def write_geojson(
    path: str | Path,
    labels: Pixels,
    cells: "pd.DataFrame | None" = None,
    axes: str = "YX",
    *,
    is_prediction: bool = False,
) -> None:
    """Write a detection for each label in each plane, with its phenotype and numbers from `cells`."""
    rows = {} if cells is None else {(row["frame"], row["label"]): row for row in cells.to_dict("records")}
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, outline in enumerate(trace_outlines(labels, axes)):
            feature = _create_feature(outline, rows.get((outline.t, outline.label), {}))
            file.write((",\n" if index else "\n") + json.dumps(feature, separators=(",", ":")))
        file.write("\n]")
        if is_prediction:
            outlines = trace_outlines(labels, axes)
            mark = compute_geometry_mark(_create_feature(outline, {})["geometry"] for outline in outlines)
            file.write(f', "{GEOJSON_MARK_KEY}": "{mark}"')
        file.write("}\n")


def _get_properties(feature: JsonObject) -> JsonObject:
    return feature.get("properties") or {}


def _get_geometry(feature: JsonObject) -> JsonObject:
    return feature.get("geometry", feature) or {}


def _flatten_features(features: list[JsonObject]) -> list[JsonObject]:
    """QuPath can nest the cells inside the annotation that they were detected in."""
    flattened = []
    for feature in features:
        flattened += [feature, *_flatten_features(_get_properties(feature).get("childObjects", []))]
    return flattened


def _get_object_type(feature: JsonObject) -> str:
    """QuPath has called it `objectType`, `object_type` and, first, an id such as "PathCellObject"."""
    properties = _get_properties(feature)
    legacy_type = str(feature.get("id")).removeprefix("Path").removesuffix("Object").lower()
    return properties.get("objectType") or properties.get("object_type") or legacy_type


def _is_region(feature: JsonObject) -> bool:
    """QuPath ends the classes that it ignores with an asterisk: "Region*", "Ignore*"."""
    classification = _get_properties(feature).get("classification")
    return _get_object_type(feature) == "tile" or (
        isinstance(classification, dict) and str(classification.get("name")).endswith("*")
    )


def _extract_polygons(geometry: JsonObject) -> list[Any]:
    if geometry.get("type") == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _extract_polygons(part)]
    coordinates = geometry.get("coordinates", [])
    polygons = {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry.get("type", ""), [])
    return [rings for rings in polygons if rings and rings[0]]


def _create_outline(feature: JsonObject) -> Outline:
    geometry = _get_geometry(feature)
    properties = _get_properties(feature)
    polygons = [[np.array(ring, float)[:, :2] for ring in rings] for rings in _extract_polygons(geometry)]
    plane = geometry.get("plane", {})
    # Elsewhere "label" often means the class, which many cells share.
    label = properties.get("fedcell_label")
    return Outline(polygons, label, max(plane.get("t", 0), 0), max(plane.get("z", 0), 0))


def _close_rings(polygon: Polygon) -> list[list[list[int]]]:
    return [[*ring.tolist(), ring[0].tolist()] for ring in polygon]


def _create_feature(outline: Outline, row: JsonObject) -> JsonObject:
    geometry: JsonObject = {
        "type": "MultiPolygon",
        "coordinates": [_close_rings(rings) for rings in outline.polygons],
    }
    if len(outline.polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": geometry["coordinates"][0]}
    if outline.t or outline.z:
        geometry["plane"] = {"c": -1, "z": outline.z, "t": outline.t}
    properties: JsonObject = {
        "objectType": "detection",
        "name": str(outline.label),
        "fedcell_label": outline.label,
    }
    if row:
        properties["classification"] = {"name": row["phenotype"]}
        properties["measurements"] = {
            key: value for key, value in row.items() if isinstance(value, float) and np.isfinite(value)
        }
    return {"type": "Feature", "geometry": geometry, "properties": properties}

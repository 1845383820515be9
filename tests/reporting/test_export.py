import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from drawn_cells import create_five_cell_labels

from napari_fedcell.datasets.pairing import find_images
from napari_fedcell.errors import FedcellError
from napari_fedcell.image import lazy_array as lazy
from napari_fedcell.image.image import Image
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.export import EXPORT_FORMATS, export
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.methods import format_methods_paragraph
from napari_fedcell.measurement.morphology import measure_cells
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.models.model import LineageStep, ModelInfo
from napari_fedcell.reporting.figures import plot_histogram, render_overlay, render_preview
from napari_fedcell.reporting.report import ReportSection, write_report

CELLS = create_five_cell_labels()
RESULT = ImageLabels("well", CELLS, pixel_size={"Y": 0.5, "X": 0.25}, image=Image.from_array(CELLS * 100))


@pytest.mark.slow
def test_every_format_of_one_result(tmp_path):
    written = export(RESULT, tmp_path, EXPORT_FORMATS)
    assert set(written) == {
        path for path in tmp_path.rglob("*") if path.parent.name != ".fedcell" and path.is_file()
    }
    for name in ("well_masks.tif", "well_rois.zip", "well.geojson"):
        np.testing.assert_array_equal(read_masks(tmp_path / name, CELLS.shape), CELLS)
    areas = pytest.approx(RESULT.compute_measurements()["area"].tolist())
    assert pd.read_csv(tmp_path / "well_cells.csv")["area"].tolist() == areas
    assert pd.read_excel(tmp_path / "well_cells.xlsx")["area"].tolist() == areas
    assert measure_files([tmp_path]).cells["area"].tolist() == areas
    features = json.loads((tmp_path / "well.geojson").read_text())["features"]
    assert [feature["properties"]["measurements"]["area"] for feature in features] == areas
    assert "Area (µm²)" in "".join(ElementTree.parse(tmp_path / "figures/well_area.svg").getroot().itertext())
    assert "0.25 × 0.5 µm" in (tmp_path / "well_methods.txt").read_text(encoding="utf-8")
    assert find_images([tmp_path]) == []


def test_five_labels_are_five_bright_colours_in_the_preview(tmp_path):
    (path,) = export(replace(RESULT, image=None), tmp_path, ["overlay"])
    overlay = np.array(PIL.Image.open(path))
    colours = {tuple(overlay[label == CELLS].max(axis=0)) for label in range(1, 6)}
    assert len(colours) == 5
    assert min(map(max, colours)) > 200
    assert not overlay[CELLS == 0].any()


@pytest.mark.filterwarnings("error")
def test_an_image_without_cells_exports_everything(tmp_path):
    export(
        ImageLabels("blank", CELLS * 0, image=Image.from_array(np.full(CELLS.shape, np.nan))),
        tmp_path,
        ["all"],
    )
    assert len((tmp_path / "blank_cells.csv").read_text().splitlines()) == 1
    assert not read_masks(tmp_path / "blank_rois.zip", CELLS.shape).any()
    assert "0 cells in 1 image" in (tmp_path / "blank_report.html").read_text(encoding="utf-8")


def test_a_report_formats_a_column_as_specified(tmp_path):
    table = pd.DataFrame({"fraction": [0, 1 / 15], "p": [0.5, 1 / 15]})
    write_report(tmp_path / "report.html", "", [ReportSection("", table=table, formats={"fraction": ".3f"})])
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall(r"<td.*?>(.*?)</td>", page) == ["0.000", "0.500", "0.067", "0.0667"]


def test_a_manual_annotation_is_backed_up(tmp_path):
    write_masks(tmp_path / "well_masks.tif", CELLS[::-1])
    for _ in range(2):
        export(RESULT, tmp_path, ["labels", "rois"])
    (backup_path,) = (tmp_path / "replaced").rglob("*.*")
    np.testing.assert_array_equal(read_masks(backup_path), CELLS[::-1])
    np.testing.assert_array_equal(read_masks(tmp_path / "well_masks.tif"), CELLS)


def test_names_stay_text_and_the_report_needs_no_other_file(tmp_path):
    name = r"../<script>alert(1)</script> $\nope$ {{ 7 * 7 }}"
    (path,) = export(replace(RESULT, name=name), tmp_path / "out", ["report"])
    page = path.read_text(encoding="utf-8")
    assert path.parent == tmp_path / "out"
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $\\nope$ {{ 7 * 7 }}" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 3


def test_a_study_of_stacks_with_unusual_condition_names(tmp_path):
    for condition, axes in (("$^^$ 5%", "TYX"), ("=b", "ZYX")):
        write_masks(tmp_path / "in" / condition / "a_masks.tif", np.stack([CELLS] * 2), axes=axes)
    written = export(measure_files([tmp_path / "in"]), tmp_path / "out", ["labels", "report", "xlsx"])
    assert [path.name for path in written[:2]] == ["$^^$ 5%_a_masks.tif", "=b_a_masks.tif"]
    assert pd.read_excel(tmp_path / "out/cells.xlsx", "conditions")["condition"].tolist() == ["$^^$ 5%", "=b"]
    assert "There is no p value" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_an_unknown_format_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(FedcellError, match="Cannot export as 'pdf'"):
        export(RESULT, tmp_path, ["csv", "pdf"])
    assert not list(tmp_path.iterdir())


def test_overlays_by_phenotype_and_by_measure():
    cells = measure_cells(CELLS)
    by_phenotype = render_overlay(None, CELLS, cells=cells, colour_by="phenotype")
    assert tuple(by_phenotype[12, 12]) == tuple(by_phenotype[14, 60]) != tuple(by_phenotype[36, 36])
    by_area = render_overlay(None, CELLS, cells=cells, colour_by="area")
    assert by_area[36, 36].sum() > by_area[12, 12].sum()


def test_a_large_preview_is_subsampled_evenly(monkeypatch):
    monkeypatch.setattr(lazy, "PIXELS_PER_BAND", 400)
    np.testing.assert_array_equal(
        render_preview(RESULT, 27), render_overlay(CELLS[::3, ::3] * 100, CELLS[::3, ::3])
    )


@pytest.mark.parametrize("column", ["spindle_index", "area", "pieces", "stray_fraction"])
@pytest.mark.parametrize(("include_border", "count"), [(False, 4), (True, 5)])
def test_a_histogram_shows_each_counted_cell(column, include_border, count):
    (axes,) = plot_histogram(measure_cells(CELLS), column, include_border=include_border).axes
    assert sum(bar.get_height() for bar in axes.patches) == count


def test_the_methods_state_the_model_and_settings():
    model = ModelInfo(name="ours", lineage=(LineageStep(kind="federated", description="3 labs"),))
    settings = {"diameter": "auto", "channels": (0, "DAPI"), "flow_threshold": 0.6, "min_size": 9}
    text = format_methods_paragraph(
        model, digest="ab" * 32, settings=settings, diameter=41.26, elongation_threshold=2.5
    )
    for expected_text in (
        "'ours'",
        "federated",
        "abababababab",
        "channel DAPI",
        "41.3 pixels",
        "of 0.6 and",
        "above 2.5",
    ):
        assert expected_text in text
    assert "segmented" not in format_methods_paragraph()

import numpy as np
import pytest
import tifffile

from napari_fedcell.annotation.corrections import DRAFT_LABELS_NOTE, ImageCorrections
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.corrections import apply_corrections
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings

LABELS = np.kron(np.arange(4).reshape(2, 2) + 1, np.pad(np.ones((6, 6), np.int32), 1))
TOP_HALF = (((-0.5, -0.5), (-0.5, 15.5), (7.5, 15.5), (7.5, -0.5)),)


def select_cells(*labels):
    return LABELS * np.isin(LABELS, labels)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Annotation(select_cells(1), "finished"), (1,)),
        (Annotation(select_cells(1), "regions", TOP_HALF), (1, 3, 4)),
        (Annotation(select_cells(1), "regions", TOP_HALF, LABELS == 4), (1, 3)),
        (Annotation(select_cells(1), "draft", erased=LABELS == 2), (1, 3, 4)),
        (Annotation(select_cells(1), "draft"), (1,)),
    ],
)
def test_a_prediction_fills_only_unprotected_pixels(annotation, expected):
    labels = apply_corrections(LABELS.copy(), "YX", ImageCorrections({(0, 0): annotation}))
    np.testing.assert_array_equal(labels > 0, select_cells(*expected) > 0)
    assert len(np.unique(labels)) == len(expected) + 1


def test_a_finished_plane_is_linked_to_its_neighbors():
    volume = np.stack([LABELS, select_cells(1, 2, 3), np.where(LABELS == 4, 9, LABELS)])
    renumbered = np.where(LABELS > 0, 5 - LABELS, 0)
    apply_corrections(volume, "ZYX", ImageCorrections({(0, 1): Annotation(renumbered, "finished")}))
    assert (volume == volume[0]).all()
    assert len(np.unique(volume)) == 5


def test_measure_counts_a_draft_and_finished_planes(tmp_path):
    tifffile.imwrite(tmp_path / "plane.tif", LABELS.astype(np.uint8))
    write_masks(tmp_path / "plane_masks.tif", LABELS, is_prediction=True)
    stack = np.stack([LABELS] * 2).astype(np.uint16)
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    write_masks(tmp_path / "stack_masks.tif", stack, axes="ZYX", is_prediction=True)
    project = Project(tmp_path)
    project.save_annotation(PlaneKey(file="plane.tif"), Annotation(select_cells(1, 2, 3), "draft"))
    for z in range(2):
        project.save_annotation(PlaneKey(file="stack.tif", z=z), Annotation(select_cells(1, 2), "finished"))
    measured = measure_files([tmp_path])
    assert measured.cells.groupby("image").size().to_dict() == {"plane": 3, "stack": 2}
    assert any(DRAFT_LABELS_NOTE in note for note in measured.notes)


def test_measure_needs_no_mask_file_for_a_finished_image(tmp_path):
    for name, status in {"a.tif": "finished", "b.tif": "draft"}.items():
        tifffile.imwrite(tmp_path / name, LABELS.astype(np.uint8))
        Project(tmp_path).save_annotation(PlaneKey(file=name), Annotation(select_cells(1, 2), status))
    measured = measure_files([tmp_path])
    assert measured.cells["image"].tolist() == ["a", "a"]
    assert "b.tif has no masks" in measured.failures[0]


def test_a_batch_follows_a_later_draft_and_names_the_labels_of_a_replaced_image(tmp_path):
    def run_batch():
        return segment_files([tmp_path], tmp_path / "out", load_model(), SegmentSettings(diameter=24))

    tifffile.imwrite(tmp_path / "a.tif", generate_cells(3, shape=(128, 160), diameter=24)[0])
    cell_count = len(run_batch().cells)
    labels = read_masks(tmp_path / "out" / "a_masks.tif")
    draft = Annotation(labels * (labels > 1), "draft", erased=labels == 1)
    Project(tmp_path).save_annotation(PlaneKey(file="a.tif"), draft)
    assert len(run_batch().cells) == cell_count - 1
    tifffile.imwrite(tmp_path / "a.tif", np.zeros_like(labels, np.uint8))
    result = run_batch()
    assert result.cells.empty
    assert any("replaced: a.tif" in line for line in result.format_summary())

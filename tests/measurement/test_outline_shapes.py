"""The contour's columns on analytic shapes, and against scikit-image."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays
from scipy.special import ellipe
from skimage.measure import regionprops_table

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.morphology import OUTLINE_MEASURES, format_column_title, measure_cells

POSES = pytest.mark.parametrize(
    ("angle", "spacing"), [(0, (1, 1)), (20, (1, 1)), (45, (1, 1)), (10, (1, 0.5)), (70, (0.4, 1))]
)


def measure_shape(contains, angle=0, spacing=(1, 1)):
    """Rasterise the rotated shape for which `contains(x, y)` holds, in µm."""
    y, x = np.meshgrid(*(np.arange(-110.3, 110, step) for step in spacing), indexing="ij")
    points = (x + 1j * y) * np.exp(1j * np.radians(angle))
    labels = contains(points.real, points.imag).astype(np.uint8)
    cells = measure_cells(labels, pixel_size=dict(zip("YX", spacing, strict=True)))
    return cells.loc[cells["area"].idxmax()]


@POSES
@pytest.mark.parametrize(("major", "minor"), [(25, 25), (30, 25), (40, 20), (60, 10)])
def test_ellipse(major, minor, angle, spacing):
    cell = measure_shape(lambda x, y: np.hypot(x / major, y / minor) <= 1, angle, spacing)
    perimeter = 4 * major * ellipe(1 - (minor / major) ** 2)
    assert cell["perimeter"] == pytest.approx(perimeter, rel=0.02)
    assert cell["circularity"] == pytest.approx(4 * np.pi**2 * major * minor / perimeter**2, rel=0.04)
    assert cell["solidity"] > 0.94
    assert [cell["feret_max"], cell["feret_min"]] == pytest.approx([2 * major, 2 * minor], abs=1)
    assert cell["length"] == pytest.approx(2 * major, rel=0.02)
    assert cell["width"] == pytest.approx(2 * minor, abs=1)


@POSES
def test_rectangle_length_is_its_edge_and_not_its_diagonal(angle, spacing):
    cell = measure_shape(lambda x, y: (abs(x) <= 40) & (abs(y) <= 15), angle, spacing)
    assert cell["perimeter"] == pytest.approx(220, rel=0.025)
    assert cell["feret_max"] == pytest.approx(np.hypot(80, 30), abs=1.5)
    assert [cell["length"], cell["width"], cell["feret_min"]] == pytest.approx([80, 30, 30], abs=1.2)


@POSES
@pytest.mark.parametrize("bend_degrees", [45, 120, 180, 300])
@pytest.mark.parametrize(("profile_exponent", "tolerance"), [(0, 0.025), (0.5, 0.02), (1, 0.05)])
def test_bent_cell(bend_degrees, profile_exponent, tolerance, angle, spacing):
    """Arcs of 150 × 14 µm with blunt, round and pointed ends. Pixels lose the last part of a point."""
    radius = 150 / np.radians(bend_degrees)

    def contains(x, y):
        position = np.arctan2(x, y + radius - 25) * radius / 75
        half_width = 7 * np.maximum(1 - position**2, 0) ** profile_exponent
        return (abs(position) <= 1) & (abs(np.hypot(x, y + radius - 25) - radius) <= half_width)

    cell = measure_shape(contains, angle, spacing)
    assert cell["length"] == pytest.approx(150, rel=tolerance)
    assert cell["width"] == pytest.approx(14, abs=1)


@POSES
def test_s_shaped_cell(angle, spacing):
    x = np.linspace(-70, 70, 1000)
    expected = np.hypot(np.diff(x), np.diff(20 * np.sin(x * np.pi / 70))).sum()
    cell = measure_shape(
        lambda x, y: (
            abs(y - 20 * np.sin(x * np.pi / 70)) <= 7 * np.sqrt(np.maximum(1 - (x / 70) ** 2, 0)) - 1e-9
        ),
        angle,
        spacing,
    )
    assert cell["length"] == pytest.approx(expected, rel=0.02)


def test_side_branch_and_hole_do_not_change_the_length():
    def contains(x, y):
        branch = (abs(x) <= 3) & (y > 0) & (y < 35)
        return ((np.hypot(x / 70, y / 9) <= 1) | branch) & (np.hypot(x - 20, y) > 3)

    assert measure_shape(contains, 30)["length"] == pytest.approx(140, rel=0.02)


def test_lines_and_single_pixels():
    labels = np.zeros((40, 40), np.uint8)
    labels[1, 1] = 1
    labels[3, 5:25] = 2
    labels[10, 5:31] = labels[10:36, 5] = 3
    cells = measure_cells(labels)
    assert list(cells["length"]) == pytest.approx([1, 20, 51], rel=0.04)
    assert list(cells["width"][:2]) == pytest.approx([1, 1])


def test_agreement_with_scikit_image():
    labels = generate_cells(3, shape=(400, 400), diameter=30)[1]
    cells = measure_cells(labels)
    properties = ("solidity", "feret_diameter_max", "perimeter_crofton")
    expected = pd.DataFrame(regionprops_table(labels, properties=properties))[~cells["fragmented"]]
    cells = cells[~cells["fragmented"]]
    assert len(cells) > 20
    np.testing.assert_allclose(cells["solidity"], expected["solidity"])
    np.testing.assert_allclose(cells["feret_max"], expected["feret_diameter_max"], atol=1)
    np.testing.assert_allclose(cells["perimeter"], expected["perimeter_crofton"], rtol=0.06)


def test_volume_is_measured_by_its_footprint():
    footprint = generate_cells(1, shape=(96, 96), diameter=24)[1]
    volume = np.stack([np.zeros_like(footprint), footprint, footprint])
    columns = list(OUTLINE_MEASURES)
    pd.testing.assert_frame_equal(
        measure_cells(volume, axes="ZYX")[columns], measure_cells(footprint)[columns]
    )


@settings(derandomize=True, deadline=None, max_examples=150)
@given(arrays(bool, (12, 14)))
def test_invariants_of_any_mask(mask):
    labels = np.pad(mask, 1).astype(np.uint8)
    cells = measure_cells(labels)
    assert (cells[list(OUTLINE_MEASURES)] > 0).all(axis=None)
    assert (cells[["circularity", "solidity"]] <= 1).all(axis=None)
    assert (cells["feret_min"] <= cells["feret_max"]).all()
    assert (cells["width"] <= cells["length"]).all()
    assert (cells["length"] <= cells["perimeter"]).all()
    scaled = measure_cells(labels, pixel_size={"Y": 0.25, "X": 0.25})
    for column in ("perimeter", "feret_max", "feret_min", "length", "width"):
        np.testing.assert_allclose(scaled[column] * 4, cells[column])


def test_titles_have_units():
    cells = measure_cells(np.ones((2, 2), np.uint8), pixel_size={"Y": 1, "X": 1})
    assert format_column_title(cells, "mean_length") == "Mean length (µm)"
    assert format_column_title(cells, "solidity") == "Solidity"


def test_evaluation_does_not_load_the_kernels():
    script = (
        "import sys, numpy as np; from napari_fedcell.measurement import evaluation, morphology;"
        "labels = np.eye(4, dtype=int); evaluation.evaluate_pair(labels, labels);"
        "morphology.measure_cells(labels, has_outlines=False); sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

import io
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
from simulated_experiments import simulate_cells

from napari_fedcell.analysis.comparison import compare_conditions
from napari_fedcell.reporting.example_images import choose_scale_bar_length
from napari_fedcell.reporting.figures import encode_figure
from napari_fedcell.reporting.plate_map import plot_plate_maps
from napari_fedcell.reporting.superplot import MAX_POINTS_PER_GROUP, plot_superplot


def compare_areas(cells):
    return compare_conditions(cells.drop_duplicates("image"), "area", cells=cells)


def read_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_superplot_has_editable_text_and_does_not_interpret_names():
    cells = simulate_cells({"control": 0, "$x_{$\x01<b>": 200}, ("$a$", "_b", "c"))
    figure = plot_superplot(compare_areas(cells)).figure
    texts = read_texts(encode_figure(figure, "svg"))
    assert {"Area (µm²)", "$x_{$ <b>", "$a$", "_b", "n = 3"} <= set(texts)
    assert any(text.startswith("Reference: control.") for text in texts)
    assert any(text.startswith("p = 0.0") for text in texts)
    assert b"/FontFile2" in encode_figure(figure, "pdf")  # TrueType, not outlines


def test_a_point_is_drawn_where_it_is_located_and_maps_to_its_cell():
    cells = simulate_cells({"control": 0, "treated": 40})
    cells.loc[250, "area"] = 900
    plot = plot_superplot(compare_areas(cells))
    outlier = plot.locate_points().nlargest(1, "value").iloc[0]
    pixels = np.array(PIL.Image.open(io.BytesIO(encode_figure(plot.figure, "png"))))
    red, green, _, _ = pixels[int(outlier["y"] * pixels.shape[0]), int(outlier["x"] * pixels.shape[1])]
    assert red > green
    point = plot.find_point(outlier["x"] + 0.005, outlier["y"])
    assert point[["image", "label"]].tolist() == cells.loc[250, ["image", "label"]].tolist()
    assert plot.find_point(0, 0) is None


def test_many_cells_are_subsampled_with_their_extremes():
    cells = simulate_cells({"control": 0, "treated": 40}, cell_count=17_000)
    plot = plot_superplot(compare_areas(cells))
    assert len(plot.points) == 2 * MAX_POINTS_PER_GROUP
    assert plot.points["value"].agg(["min", "max"]).tolist() == cells["area"].agg(["min", "max"]).tolist()
    assert len(encode_figure(plot.figure, "svg")) < 500_000


def test_many_conditions_are_wrapped_into_rows_and_all_named():
    cells = simulate_cells({f"drug {index}": 0 for index in range(50)}, image_count=1, cell_count=2)
    figure = plot_superplot(compare_areas(cells)).figure
    assert len(figure.axes) == 2
    assert {label.get_text() for axes in figure.axes for label in axes.get_xticklabels()} == set(
        cells["condition"]
    )


@pytest.mark.parametrize("value", [np.nan, 1.0])
def test_missing_and_constant_values_are_plotted(value):
    cells = simulate_cells({"control": 0, "treated": 0}).assign(area=value)
    assert "treated" in read_texts(encode_figure(plot_superplot(compare_areas(cells)).figure, "svg"))


def test_plate_map_has_each_wells_mean_and_a_plate_for_each_replicate():
    cells = simulate_cells({"control": 0, "treated": 40}, ("1", "2"))
    assert plot_plate_maps(compare_areas(cells)) is None
    cells["well"] = cells["condition"].map({"control": "B02", "treated": "G11"})
    *plates, _ = plot_plate_maps(compare_areas(cells)).axes
    assert [axes.get_title() for axes in plates] == ["Replicate 1", "Replicate 2"]
    values = plates[1].collections[0].get_array()
    assert values.shape == (8, 12)
    assert values.count() == 2
    assert values[6, 10] == pytest.approx(cells.query("well == 'G11' and replicate == '2'")["area"].mean())


def test_scale_bars_have_round_lengths():
    assert [choose_scale_bar_length(width) for width in (3, 100, 340, 2000)] == [0.5, 20, 100, 500]

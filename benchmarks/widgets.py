"""Time each feature through the panels, and the longest stall of the event loop.

    python benchmarks/widgets.py [PART ...]     parts: first 256 1024 4096 window track batch cells train

It needs a display; on a server use `xvfb-run -a`. "napari alone" rows do the same without the plugin:
they are the lower bound of the stalls, and are high where OpenGL is drawn in software.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["FEDCELL_HOME"] = str(Path(SCRATCH.name, "home"))
os.environ["NAPARI_CONFIG"] = str(Path(SCRATCH.name, "napari.yaml"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import napari  # noqa: E402
import numpy as np  # noqa: E402
import tifffile  # noqa: E402
from qtpy.QtCore import Qt  # noqa: E402
from viewer_driving import EventLoopLatencyMeter, ViewerDriver, run_event_loop, wait_until  # noqa: E402

from napari_fedcell.io.generated import generate_cells, write_site  # noqa: E402
from napari_fedcell.widgets.common.jobs import JobBar  # noqa: E402
from napari_fedcell.widgets.launch import PANEL_NAMES  # noqa: E402


@contextmanager
def time_block(
    driver: ViewerDriver, name: str, api_call: Callable[[], object] | None = None
) -> Iterator[None]:
    """Print a row. `api_call` is the same work through the API, for a ratio."""
    run_event_loop(100)
    meter = EventLoopLatencyMeter(5)
    start_time = time.perf_counter()
    yield
    driver.wait_until_idle()
    seconds = time.perf_counter() - start_time
    stall, main_thread_seconds = meter.stop()
    if failed := [bar.message for bar in driver.window.findChildren(JobBar) if bar.has_failed]:
        raise SystemExit(f"{name}: {failed}")
    ratio = ""
    if api_call:
        start_time = time.perf_counter()
        api_call()
        ratio = f"{seconds / (time.perf_counter() - start_time):.2f}"
    print(
        f"| {name} | {seconds:.2f} | {1000 * stall:.0f} | {1000 * main_thread_seconds:.0f} | {ratio} |",
        flush=True,
    )


def write_images(name: str, images: list[np.ndarray]) -> Path:
    (directory := Path(SCRATCH.name, name)).mkdir()
    for index, pixels in enumerate(images):
        tifffile.imwrite(directory / f"{index}.tif", pixels)
    return directory


def benchmark_first_use(driver: ViewerDriver) -> None:
    pixels = generate_cells(0)[0]
    with time_block(driver, "napari alone: first image"):
        driver.viewer.add_image(pixels)
    for name in reversed(PANEL_NAMES):
        with time_block(driver, f"Open {name}"):
            panel = driver.open_panel(name)
    with time_block(driver, "First Segment, with imports and compiling"):
        driver.click_button(panel.segment_button)


def benchmark_image_size(driver: ViewerDriver, size: int) -> None:
    from napari_fedcell.image.image import Image
    from napari_fedcell.models.store import load_model
    from napari_fedcell.segmentation.pipeline import segment_image

    tile = min(size, 1024)
    pixels, truth = (np.tile(part, (size // tile,) * 2) for part in generate_cells(1, shape=(tile, tile)))
    directory = write_images(f"side{size}", [pixels, pixels.T])
    panel = driver.open_panel("Segment")
    with time_block(driver, f"{size} px: open"):
        panel.file_opener.open_file(directory / "0.tif")
    with time_block(driver, f"{size} px: napari alone, add labels"):
        plain = driver.viewer.add_labels(truth.astype(np.uint16))
    with time_block(driver, f"{size} px: napari alone, remove them"):
        driver.viewer.layers.remove(plain)

    def segment_with_api(part: np.ndarray = pixels) -> None:
        segment_image(Image.from_array(part), load_model(), panel.get_settings())

    segment_with_api(pixels[:tile, :tile])  # or the panel alone would pay for compiling the network
    with time_block(driver, f"{size} px: segment", segment_with_api):
        driver.click_button(panel.segment_button)
    if size == tile:  # the flows of a larger image are not kept
        with time_block(driver, f"{size} px: move a threshold"):
            panel.cell_threshold.setValue(0.5 - panel.cell_threshold.value())
    with time_block(driver, f"{size} px: start correcting"):
        driver.click_button(panel.correct_button)
    annotate_panel = driver.open_panel("Annotate and train")
    layer = panel.cell_layer.layer
    middle = size // 2
    annotate_panel.auto_predict.setChecked(False)
    driver.viewer.scene.camera.center = (middle, middle)
    driver.viewer.scene.camera.zoom = 2
    for tool, stroke in {
        "Draw": [(-30, -30), (-30, 30), (30, 30), (30, -30)],
        "Split": [(-40, 0), (40, 0)],
    }.items():
        annotate_panel.tools.select_tool(tool)
        with time_block(driver, f"{size} px: {tool.lower()}, and save"):
            driver.drag_mouse(layer, np.add(stroke, middle))
            wait_until(lambda: annotate_panel.controller.writer.is_saved)
    with time_block(driver, f"{size} px: finish, next image"):
        driver.press_key("a")
    with time_block(driver, f"{size} px: previous image"):
        driver.press_key(Qt.Key.Key_N, Qt.KeyboardModifier.ShiftModifier)
    annotate_panel.tools.select_tool(None)


def benchmark_window(driver: ViewerDriver) -> None:
    """A plane of 51 megapixels, which is corrected in windows."""
    pixels, truth = generate_cells(1, shape=(1024, 1024))
    directory = write_images("window", [np.tile(pixels, (7, 7))])
    offsets = np.arange(49, dtype=np.int32).reshape(7, 7) * int(truth.max())
    labels = np.block([[np.where(truth > 0, truth + offset, 0) for offset in row] for row in offsets])
    tifffile.imwrite(directory / "0_cp_masks.tif", labels)
    panel = driver.open_panel("Annotate and train")
    with time_block(driver, "7168 px: open a window"):
        panel.open_directory(directory)
    panel.tools.select_tool("Draw")
    with time_block(driver, "7168 px: draw, and save"):
        outline = [(740, 740), (740, 800), (800, 800), (800, 740)]
        driver.drag_mouse(panel.controller.session.cell_layer.layer, outline)
        wait_until(lambda: panel.controller.writer.is_saved)
    with time_block(driver, "7168 px: finish, next window"):
        driver.click_button(panel.finish_button)
    panel.tools.select_tool(None)


def benchmark_tracking(driver: ViewerDriver) -> None:
    from moving_cells import draw_moving_cells

    panel = driver.open_panel("Track")
    for repeat_count in (3, 10):
        tiles = [draw_moving_cells(step=1) for _ in range(repeat_count)]
        rows = [
            [
                np.where(tile > 0, tile + 10 * (row * repeat_count + column), 0)
                for column, tile in enumerate(tiles)
            ]
            for row in range(repeat_count)
        ]
        driver.viewer.layers.clear()
        driver.viewer.add_labels(np.block(rows))
        name = f"{3 * repeat_count**2} tracks"
        with time_block(driver, f"{name}: track"):
            driver.click_button(panel.track_button)
        with time_block(driver, f"{name}: select and cut"):
            panel.controller.click_point((0, 15, 15))
            panel.controller.cut_track(3)


def benchmark_batch(driver: ViewerDriver) -> None:
    images = [generate_cells(seed, shape=(128, 128))[0] for seed in range(20)]
    directory = write_images(
        "batch", [np.roll(images[index % 20], index // 20, axis=0) for index in range(500)]
    )
    panel = driver.open_panel("Segment")
    panel.batch_section.input_directory_field.line_edit.setText(str(directory))
    for name in ("segment", "resume"):
        with time_block(driver, f"500 files of 128 px: {name}"):
            panel.batch_section.start_batch()
    with time_block(driver, "500 files: measure and plot"):
        driver.open_panel("Measure").comparison_section.compare_directories([directory])
    annotate_panel = driver.open_panel("Annotate and train")
    with time_block(driver, "500 files: open to annotate"):
        annotate_panel.open_directory(directory)
    with time_block(driver, "500 files: suggest the next"):
        annotate_panel.open_suggested_plane()


def benchmark_many_cells(driver: ViewerDriver) -> None:
    labels = np.kron(np.arange(1, 50_001).reshape(200, 250), np.pad(np.ones((12, 9), int), ((2, 2), (3, 4))))
    driver.open_panel("Segment")
    layer = driver.viewer.add_labels(labels.astype(np.uint16))
    with time_block(driver, "50,000 cells: measure"):
        panel = driver.open_panel("Measure")
    with time_block(driver, "50,000 cells: sort"):
        panel.table.horizontalHeader().setSortIndicator(1, Qt.SortOrder.DescendingOrder)
    with time_block(driver, "50,000 cells: choose a row"):
        panel.table.selectRow(25_000)
    with time_block(driver, "50,000 cells: colour by phenotype"):
        driver.select_item(panel.colour_box, "Phenotype")
    with time_block(driver, "50,000 cells: change the threshold"):
        panel.elongation_threshold.setValue(1.25)
    with time_block(driver, "50,000 cells: paint and measure again"):
        layer.paint((100, 100), 7)
    for kind in ("csv", "figures"):
        with time_block(driver, f"50,000 cells: export {kind}"):
            panel.exporter.start_export(Path(SCRATCH.name, "export"), kind)


def benchmark_training(driver: ViewerDriver) -> None:
    write_site(directory := Path(SCRATCH.name, "site"), "phase", 5, seed=0)
    panel = driver.open_panel("Annotate and train")
    panel.open_directory(directory)
    driver.wait_until_idle()
    panel.training_section.epochs.setValue(5)
    with time_block(driver, "Train 5 epochs on five 256 px images"):
        panel.start_training()


def main() -> None:
    parts: dict[str, Callable[[ViewerDriver], None]] = {"first": benchmark_first_use}
    parts |= {
        str(size): lambda driver, size=size: benchmark_image_size(driver, size) for size in (256, 1024, 4096)
    }
    parts |= {"window": benchmark_window, "track": benchmark_tracking}
    parts |= {"cells": benchmark_many_cells, "batch": benchmark_batch, "train": benchmark_training}
    driver = ViewerDriver(napari.Viewer())
    print(
        "| Work | Seconds | Longest stall, ms | Main thread's CPU, ms | Time ÷ the API's |\n"
        + "|---" * 5
        + "|"
    )
    for name in sys.argv[1:] or parts:
        parts[name](driver)
        driver.viewer.layers.clear()
    driver.viewer.close()


if __name__ == "__main__":
    main()

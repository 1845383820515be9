"""Make the screenshots in docs/images by driving a real viewer.

    xvfb-run -a -s "-screen 0 1366x768x24" python docs/screenshots.py [SITE]

SITE is a copy of the Usiigaci images (MIT licence), with train/ and test/ in Cellpose's layout.
"""

import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
SCRATCH = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["FEDCELL_HOME"] = str(Path(SCRATCH.name, "home"))
os.environ["NAPARI_CONFIG"] = str(Path(SCRATCH.name, "napari.yaml"))
sys.path.insert(0, str(REPOSITORY / "tests"))

import napari  # noqa: E402
from federation_harness import FederationHarness  # noqa: E402
from PIL import Image  # noqa: E402
from viewer_driving import ViewerDriver, run_event_loop, wait_until  # noqa: E402

from napari_fedcell.models.store import load_model  # noqa: E402
from napari_fedcell.utils.processes import start_child_process, terminate_child_process  # noqa: E402
from napari_fedcell.widgets.launch import DEMO_PANEL_NAMES  # noqa: E402

SITE = REPOSITORY.parent / "shared" / "data" / "cells" / "cells_phase"
SHOWN_FILE_NAME = "set21_0_img.png"
FINISHED_IMAGES = 5
ROUND_COUNT = 2
TIMEOUT_SECONDS = 1800


def save_screenshot(driver: ViewerDriver, name: str) -> None:
    driver.wait_until_idle()
    run_event_loop(300)
    (path := REPOSITORY / "docs" / "images" / f"{name}.png").parent.mkdir(exist_ok=True)
    driver.window.grab().save(str(path))
    screenshot = Image.open(path).convert("RGB")
    screenshot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=4).save(path, optimize=True)


def segment_and_measure(driver: ViewerDriver, image: Path) -> None:
    panel = driver.open_panel("Segment")
    panel.file_opener.open_file(image)
    driver.wait_until_idle()
    driver.click_button(panel.segment_button)
    save_screenshot(driver, "workbench")
    panel = driver.open_panel("Measure")
    driver.wait_until_idle()
    driver.select_item(panel.colour_box, "Phenotype")
    panel.elongation_threshold.setValue(2)
    save_screenshot(driver, "measure")


def annotate_directory(driver: ViewerDriver, directory: Path) -> None:
    panel = driver.open_panel("Annotate and train")
    panel.open_directory(directory)
    driver.wait_until_idle()
    driver.press_key("c")
    save_screenshot(driver, "annotate")


def track_sample(driver: ViewerDriver) -> None:
    for name in DEMO_PANEL_NAMES[1:]:
        driver.viewer.window.remove_dock_widget(driver.open_panel(name))
    driver.viewer.open_sample("napari-fedcell", "time-lapse")
    panel = driver.open_panel("Track")
    driver.click_button(panel.track_button)
    driver.viewer.dims.set_current_step(0, 18)
    cell = panel.controller.output.cells.query("frame == 18").iloc[0]
    driver.click_canvas(panel.track_layers.labels_layer, (cell["centroid_y"], cell["centroid_x"]))
    save_screenshot(driver, "track")


def analyse_experiment(driver: ViewerDriver) -> None:
    """The steps of the tutorial."""
    driver.viewer.open_sample("napari-fedcell", "translocation")
    panel = driver.open_panel("Experiment")
    driver.wait_until_idle()
    driver.click_button(panel.design.suggest_button)
    panel.tabs.setCurrentWidget(panel.run)
    panel.run.channels_field.setText("GFP,DAPI")
    panel.run.nuclei_box.setChecked(True)
    panel.run.filters_field.setText("nucleus_count=1")
    driver.click_button(panel.run.start_button)
    review = panel.review
    panel.tabs.setCurrentWidget(review)
    review.gallery.setCurrentIndex(review.gallery_model.index(0))
    driver.wait_until_idle()
    review.reason_box.setCurrentText("out of focus")
    driver.click_button(review.image_button)
    figure = panel.figure
    panel.tabs.setCurrentWidget(figure)
    index = figure.measure_box.findData("mean_nuclear_cytoplasmic_ratio_GFP")
    driver.select_item(figure.measure_box, figure.measure_box.itemText(index))
    point = figure.controller.result.superplot.locate_points().iloc[-1]
    figure.figure_label.clicked.emit(point.x, point.y)
    save_screenshot(driver, "experiment")


def join_federation(driver: ViewerDriver, source: Path) -> None:
    """Three labs with two images each. The panel is the first; the others run `fedcell join`."""
    images = sorted(source.glob("*_img.png"))
    directories = [Path(SCRATCH.name, f"Lab {number}") for number in (1, 2, 3)]
    for index, directory in enumerate(directories):
        directory.mkdir()
        for image in images[2 * index : 2 * index + 2]:
            shutil.copy(image, directory)
            shutil.copy(source / image.name.replace("_img", "_masks"), directory)
    with closing(FederationHarness(Path(SCRATCH.name))) as federation:
        federation.start_server(model=load_model(), rounds=ROUND_COUNT, local_epochs=2, learning_rate=3e-4)
        processes = []
        for directory in directories[1:]:
            arguments = ("join", federation.create_invite(directory.name), "--data", directory, "--yes")
            environment = {"FEDCELL_HOME": f"{directory} home"}
            process = start_child_process("napari_fedcell", *arguments, environment=environment)
            federation.stack.callback(terminate_child_process, process)
            processes.append(process)
        panel = driver.open_panel("Federation")
        panel.form.invite_field.setText(federation.create_invite(directories[0].name))
        panel.form.data_directory_field.line_edit.setText(str(directories[0]))
        driver.click_button(panel.join_button, wait=False)
        wait_until(panel.agree_button.isVisible)
        driver.click_button(panel.agree_button, wait=False)
        wait_until(lambda: len(federation.get_contributors()) == ROUND_COUNT, TIMEOUT_SECONDS)
        for process in processes:  # their own models are not shown
            terminate_child_process(process)
        wait_until(driver.is_idle, TIMEOUT_SECONDS)
    panel.form.data_directory_field.line_edit.setText(directories[0].name)
    driver.viewer.open(images[0], plugin="napari")
    save_screenshot(driver, "federation")


def copy_images(source: Path) -> Path:
    """The published masks of the first images stand for a person's finished ones."""
    (directory := Path(SCRATCH.name, "Phase contrast")).mkdir()
    for index, image in enumerate(sorted(source.glob("*_img.png"))):
        shutil.copy(image, directory)
        if index < FINISHED_IMAGES:
            shutil.copy(source / image.name.replace("_img", "_masks"), directory)
    return directory


def main() -> None:
    site = Path(sys.argv[1]) if sys.argv[1:] else SITE
    directory = copy_images(site / "test")  # the built-in models have not seen these
    driver = ViewerDriver(napari.Viewer())
    for name in DEMO_PANEL_NAMES:
        driver.open_panel(name)
    segment_and_measure(driver, directory / SHOWN_FILE_NAME)
    driver.viewer.layers.clear()
    annotate_directory(driver, directory)
    driver.viewer.layers.clear()
    join_federation(driver, site / "test")
    driver.viewer.layers.clear()
    analyse_experiment(driver)
    driver.viewer.layers.clear()
    track_sample(driver)
    driver.viewer.close()


if __name__ == "__main__":
    main()

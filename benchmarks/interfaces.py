"""Time each feature through Python, the command and its panel, at a usual size and at ten times that.

    OMP_NUM_THREADS=1 xvfb-run -a python benchmarks/interfaces.py [FEATURE ...]

The figures are CPU seconds, child processes included, so that other programs hardly change them. Python and
the panels are warm, and a command's time includes its start.
"""

import gc
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from widgets import ViewerDriver, napari, run_event_loop, wait_until  # sets the paths, so it comes first

# isort: split
import interface_inputs as inputs
import numpy as np
from interface_inputs import create_path
from large_image import run_command
from sites import print_header, print_row

import napari_fedcell as api
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.measurement.export import COMPARISON_FORMATS, export
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.models import store
from napari_fedcell.models.built_in import DEFAULT_MODEL_NAME
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.tasks.prediction import predict_files
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.predict.view import open_predict_panel

EPOCH_COUNT = 1
POLL_INTERVAL_MILLISECONDS = 200  # faster polling would add to the panel's CPU time
GRADING_OPTIONS = {"encoder": "resnet18.a1_in1k", "streams": 1, "classes": ["a", "b"]}
MODEL_WIDTHS = {1: (10, 20, 40, 80), 10: (32, 64, 128, 256)}
"""By scale. The second U-Net has ten times the weights of the first."""


@dataclass(frozen=True)
class Workload:
    """The same work through each interface that offers it."""

    title: str
    run_in_python: Callable[[], object] | None
    command: list[object]
    start_in_panel: Callable[[], object] | None = None


@dataclass(frozen=True)
class Context:
    driver: ViewerDriver
    scale: int
    cleanup: ExitStack


def prepare_file(context, title, path):
    panel = context.driver.open_panel("Segment")
    panel.file_opener.open_file(path)
    command = ["segment", path, "--out", create_path()]
    return Workload(title, partial(segment_and_measure, path), command, panel.start_segmentation)


def segment_and_measure(path):
    labels = api.segment(path)
    api.measure(labels, axes="ZYX"[-labels.ndim :])


def prepare_image(context):
    title = f"Segment an image of {context.scale * np.prod(inputs.FIELD_SHAPE) / 1e6:.1f} megapixels"
    return prepare_file(context, title, inputs.write_mosaic(context.scale))


def prepare_volume(context):
    title = f"Segment a volume of {context.scale * np.prod(inputs.VOLUME_SHAPE) / 1e6:.1f} megavoxels"
    return prepare_file(context, title, inputs.write_volume(context.scale))


def prepare_batch(context):
    file_count = 3 * context.scale
    directory = inputs.write_fields(file_count, inputs.SMALL_FIELD_SHAPE, has_masks=False)
    section = context.driver.open_panel("Segment").batch_section
    section.input_directory_field.line_edit.setText(str(directory))
    return Workload(
        f"Segment {file_count} files",
        lambda: [segment_and_measure(path) for path in directory.glob("*.tif")],
        ["segment", directory, "--out", create_path()],
        section.start_batch,
    )


def prepare_measuring(context):
    file_count = 20 * context.scale
    directory = inputs.write_fields(file_count)
    section = context.driver.open_panel("Measure").comparison_section
    return Workload(
        f"Measure {file_count} files",
        partial(api.measure, directory),
        ["measure", directory, "--out", create_path()],
        partial(section.compare_directories, [directory]),
    )


def prepare_export(context, title, directories, export_format):
    section = context.driver.open_panel("Measure").comparison_section
    formats = {"csv", export_format, *(COMPARISON_FORMATS if len(directories) > 1 else ())}

    def start_in_panel():
        section.compare_directories(directories)
        wait_for_jobs(context.driver)
        section.exporter.start_export(create_path(), export_format)

    return Workload(
        title,
        lambda: export(measure_files(directories), create_path(), formats),
        ["measure", *directories, "--out", create_path(), "--export", export_format],
        start_in_panel,
    )


def prepare_report(context):
    title = f"Compare two conditions of {3 * context.scale} files, with a report"
    return prepare_export(context, title, inputs.write_conditions(3 * context.scale), "report")


def prepare_all_formats(context):
    title = f"Measure {2 * context.scale} files, and export all formats"
    return prepare_export(context, title, [inputs.write_fields(2 * context.scale)], "all")


def prepare_tracking(context):
    frame_count = 10 * context.scale
    path = inputs.write_sequence(frame_count)
    panel = context.driver.open_panel("Track")
    panel.file_opener.open_file(path)
    command = ["track", path, "--out", create_path()]
    return Workload(f"Track {frame_count} frames", partial(api.track, path), command, panel.start_tracking)


def prepare_evaluation(context):
    file_count = 20 * context.scale
    directory = inputs.write_fields(file_count)
    run_in_python = partial(api.evaluate, directory, directory)
    return Workload(f"Evaluate {file_count} files", run_in_python, ["evaluate", directory, directory])


def prepare_training(context):
    image_count = 2 * context.scale
    directory = inputs.write_fields(image_count, inputs.SMALL_FIELD_SHAPE)
    panel = context.driver.open_panel("Annotate and train")
    panel.open_directory(directory)
    panel.training_section.epochs.setValue(EPOCH_COUNT)
    return Workload(
        f"Train on {image_count} images",
        partial(api.train, directory, epochs=EPOCH_COUNT),
        ["train", directory, "--out", create_path(), "--epochs", EPOCH_COUNT],
        panel.start_training,
    )


def prepare_joining(context):
    image_count = 2 * context.scale
    directory = inputs.write_fields(image_count, inputs.SMALL_FIELD_SHAPE)
    panel = context.driver.open_panel("Federation")
    options = ("--port", 0, "--min-labs", 1, "--rounds", 2, "--local-epochs", EPOCH_COUNT)
    server = context.cleanup.enter_context(ServerProcess(create_path(), *options, log=create_path()))
    invite = ClientRegistry(server.state_directory).create_invite("lab")
    panel.form.data_directory_field.line_edit.setText(str(directory))
    panel.form.one_round.setChecked(True)

    def start_in_panel():
        panel.join_federation()
        wait_until(panel.agree_button.isVisible)
        panel.agree_button.click()

    command = ["join", invite, "--data", directory, "--yes", "--one-round"]
    return Workload(f"Join for a round with {image_count} images", None, command, start_in_panel)


def create_cell_model(scale):
    """An untrained U-Net, and a phrase with its size."""
    model = create_unet_model(MODEL_WIDTHS[scale])
    weight_count = sum(array.size for array in model.weights.values())
    return model, f"{weight_count / 1e6:.1f} million weights"


def prepare_model_export(format_title, suffix, context):
    model, size = create_cell_model(context.scale)
    name = store.add_model(model)
    controller = context.driver.open_panel("Segment").model_picker.controller
    return Workload(
        f"Export {size} for {format_title}",
        lambda: store.export_model(api.load_model(name), create_path(f"model{suffix}")),
        ["models", "export", name, create_path(f"model{suffix}")],
        partial(controller.export_model, name, create_path(f"model{suffix}")),
    )


def prepare_model_import(context):
    model, size = create_cell_model(context.scale)
    path = create_path("model.zip")
    store.export_model(model, path)
    controller = context.driver.open_panel("Segment").model_picker.controller
    return Workload(
        f"Import {size} from BioImage.IO",
        lambda: store.add_model(api.load_model(path), create_path().parent.name),
        ["models", "add", path],
        partial(controller.add_model_file, path),
    )


def prepare_prediction(context, title, path, model):
    model_path = create_path("model.safetensors")
    model.write_file(model_path)
    controller = open_predict_panel(context.driver.viewer).controller
    controller.add_model(model_path)
    return Workload(
        title,
        lambda: predict_files([path], create_path(), api.load_model(model_path)),
        ["predict", path, "--model", model_path, "--out", create_path()],
        partial(controller.predict_file, path),
    )


def prepare_lesions(context):
    slice_count = 24 * context.scale
    title = f"Find lesions in {slice_count} slices"
    model = load_task("lesions-2d").create_model({}, 0)
    return prepare_prediction(context, title, inputs.write_scan(slice_count), model)


def prepare_grading(context):
    tile_count = 10 * context.scale
    title = f"Grade a slide of {tile_count} tiles"
    model = load_task("grading").create_model(GRADING_OPTIONS, 0)
    return prepare_prediction(context, title, inputs.write_slide(tile_count), model)


FEATURES = {
    "image": prepare_image,
    "batch": prepare_batch,
    "volume": prepare_volume,
    "measure": prepare_measuring,
    "report": prepare_report,
    "export": prepare_all_formats,
    "track": prepare_tracking,
    "evaluate": prepare_evaluation,
    "train": prepare_training,
    "join": prepare_joining,
    "to-cellpose": partial(prepare_model_export, "Cellpose 3", ".pt"),
    "to-bioimageio": partial(prepare_model_export, "BioImage.IO", ".zip"),
    "import": prepare_model_import,
    "lesions": prepare_lesions,
    "grading": prepare_grading,
}


def get_cpu_seconds():
    """Those of this process, and of its children that have exited."""
    times = os.times()
    return np.array([times.user + times.system, times.children_user + times.children_system])


def wait_for_jobs(driver):
    job_bars = driver.window.findChildren(JobBar)
    while any(bar.is_busy for bar in job_bars):
        run_event_loop(POLL_INTERVAL_MILLISECONDS)
    driver.wait_until_idle()
    if failures := [bar.message for bar in driver.window.findChildren(JobBar) if bar.has_failed]:
        raise SystemExit(failures)


def time_action(driver, action):
    if action is None:
        return None
    wait_for_jobs(driver)
    gc.collect()
    start_seconds = get_cpu_seconds()
    action()
    wait_for_jobs(driver)
    return (get_cpu_seconds() - start_seconds).sum()


def time_command(arguments):
    """CPU seconds and peak memory in GB."""
    start_seconds = get_cpu_seconds()[1]
    _, peak_gigabytes = run_command(list(map(str, arguments)))
    return get_cpu_seconds()[1] - start_seconds, peak_gigabytes


def time_workload(context, workload):
    if context.scale == 1 and workload.run_in_python:
        workload.run_in_python()  # imports and compiles
    python_seconds = time_action(context.driver, workload.run_in_python)
    command_seconds, gigabytes = time_command(workload.command)
    store.set_default_model(DEFAULT_MODEL_NAME)  # joining changes it
    panel_seconds = time_action(context.driver, workload.start_in_panel)
    store.set_default_model(DEFAULT_MODEL_NAME)
    values = (python_seconds, command_seconds, panel_seconds, gigabytes)
    print_row(workload.title, *("" if value is None else f"{value:.1f}" for value in values))


def main():
    driver = ViewerDriver(napari.Viewer())
    driver.viewer.add_image(inputs.generate_field(0)[0])  # napari compiles its shaders for the first layers
    driver.viewer.add_labels(inputs.generate_field(0)[1])
    print_header("Work", "Python, s", "Command, s", "Panel, s", "Command's memory, GB")
    for name, scale in itertools.product(sys.argv[1:] or FEATURES, (1, 10)):
        driver.viewer.layers.clear()
        with ExitStack() as cleanup:
            context = Context(driver, scale, cleanup)
            time_workload(context, FEATURES[name](context))
    driver.viewer.close()


if __name__ == "__main__":
    main()

from pathlib import Path

import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.widgets.segment.batch_controller import BatchController, BatchOptions


@pytest.fixture
def job_runner():
    return SynchronousJobRunner()


@pytest.fixture
def controller(job_runner):
    return BatchController(
        job_runner, lambda: "starter", lambda: SegmentSettings(diameter=24), lambda _: None
    )


def test_a_failure_is_listed_in_the_message_and_in_the_measurements(controller, job_runner, image_directory):
    (image_directory / "corrupt.tif").write_bytes(b"not an image")
    controller.start_batch(BatchOptions(image_directory))
    assert not controller.is_incomplete
    assert len(list((image_directory / "fedcell-results").glob("*_masks.tif"))) == 3
    assert job_runner.has_failed
    assert "1 file failed" in job_runner.message
    assert "corrupt.tif" in job_runner.message
    assert "corrupt.tif" in controller.measure_results().failures[0]


def test_a_batch_needs_an_input_directory(controller, job_runner):
    controller.start_batch(BatchOptions(None))
    assert "input directory" in job_runner.message
    assert not controller.is_incomplete


def test_a_suggestion_replaces_only_an_empty_field_or_a_previous_suggestion(controller, job_runner):
    assert controller.choose_input_directory(None, Path("first")) == Path("first")
    assert controller.choose_input_directory(Path("first"), Path("second")) == Path("second")
    assert controller.choose_input_directory(Path("typed"), Path("third")) == Path("typed")
    job_runner.is_busy = True
    assert controller.choose_input_directory(Path("second"), Path("third")) == Path("second")

import sys

import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell import train
from napari_fedcell.models import store
from napari_fedcell.widgets.predict.controller import PredictController

sys.modules.setdefault("triton", None)  # see viewer_driving


@pytest.fixture
def job_runner():
    return SynchronousJobRunner()


@pytest.fixture
def displayed_layer_data():
    return []


@pytest.fixture
def controller(job_runner, displayed_layer_data):
    controller = PredictController(
        job_runner, lambda: None, lambda _, data: displayed_layer_data.extend(data)
    )
    controller.refresh_models()
    return controller


def test_cell_models_are_neither_listed_nor_added(controller, job_runner, tmp_path):
    path = tmp_path / "cells.safetensors"
    path.write_bytes(store.load_model().to_bytes())
    controller.add_model(path)
    assert "Add it in the Segment panel" in job_runner.message
    assert not controller.model_names_by_title
    controller.predict_file(tmp_path / "scan.nii.gz")
    assert "No model is selected" in job_runner.message


@pytest.mark.slow
def test_a_lesion_model_is_added_applied_and_saved(controller, job_runner, displayed_layer_data, tmp_path):
    from drawn_tissue import write_brain_scans

    write_brain_scans(tmp_path / "scans", range(3))
    model_path = tmp_path / "lesions.safetensors"
    network = {"width": 4, "voxel_size": 6, "patch": [32, 32]}
    train(tmp_path / "scans", model_path, task="lesions-2d", network=network, epochs=1)
    controller.add_model(model_path)
    assert controller.model_name == "lesions"

    controller.predict_file(tmp_path / "photo.png")
    assert "photo.png is not a supported input" in job_runner.message
    controller.predict_file(tmp_path / "scans" / "p0_img.nii.gz")
    assert [options["name"] for _, options, _ in displayed_layer_data] == ["p0", "p0 lesions"]
    assert job_runner.message == f"p0: {controller.prediction.summary}"
    controller.save_prediction(tmp_path / "output")
    assert (tmp_path / "output" / "p0_lesions.nii.gz").is_file()

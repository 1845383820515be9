import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.errors import FedcellError
from napari_fedcell.models import store
from napari_fedcell.widgets.common.model_controller import ModelController, format_model_title


@pytest.fixture
def job_runner():
    return SynchronousJobRunner()


@pytest.fixture
def controller(job_runner):
    controller = ModelController(job_runner, lambda: None)
    controller.refresh_models()
    return controller


def test_a_model_that_is_not_downloaded_is_neither_run_nor_made_the_default(controller):
    default_name = store.get_default_model_name()
    controller.select_model("cyto3")
    assert format_model_title(controller.selected_model) == "cyto3 (to download)"
    assert store.get_default_model_name() == default_name
    with pytest.raises(FedcellError, match="Press Download to fetch cyto3"):
        controller.get_selected_name()


def test_an_external_change_of_the_default_is_detected_and_can_be_reverted(controller):
    default_name = controller.get_selected_name()
    store.set_default_model(store.add_model(store.load_model(), "copy"))
    assert controller.get_selected_name() == "copy"
    assert controller.previous_name == default_name
    controller.restore_previous_model()
    assert controller.get_selected_name() == store.get_default_model_name() == default_name


def test_a_corrupt_model_file_leaves_the_selection_unchanged(controller, job_runner, tmp_path):
    default_name = controller.get_selected_name()
    path = tmp_path / "corrupt.safetensors"
    path.write_bytes(b"not a model")
    controller.add_model_file(path)
    assert job_runner.has_failed
    assert path.name in job_runner.message
    assert controller.get_selected_name() == default_name

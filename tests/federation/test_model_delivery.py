"""What a lab receives from a federation, and which of its cells may judge it."""

import shutil

from federation_harness import create_tiny_model

from napari_fedcell.errors import Cancelled
from napari_fedcell.federation.client.hold_out_record import load_federated_split
from napari_fedcell.federation.client.model_delivery import pull_global_model
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_transmission_log
from napari_fedcell.io.generated import write_site
from napari_fedcell.models.model import LineageStep
from napari_fedcell.models.store import find_model, get_default_model_name, set_default_model
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.utils.progress import ignore_progress


def write_images(directory, count):
    shutil.rmtree(directory, ignore_errors=True)
    write_site(directory, "fluorescence", count, 0, shape=(160, 160))
    return ClientOptions(data=directory)


def load_split(options):
    model = create_tiny_model()
    federated = model.derive_model(model.weights, LineageStep(kind="federated", description="Round 1"))
    return load_federated_split(options, federated.info, ignore_progress)


def test_cells_that_trained_in_earlier_rounds_never_validate(tmp_path):
    small = load_split(write_images(tmp_path, 4))
    assert len(small.unseen_validation) == 4
    assert load_split(write_images(tmp_path, 4)).get_training_strips() == small.get_training_strips()
    (held_out,) = load_split(write_images(tmp_path, 5)).unseen_validation
    assert held_out.data.checksum not in small.get_training_strips()
    assert not load_split(write_images(tmp_path, 4)).unseen_validation


def test_images_that_trained_whole_with_release_0_1_0_never_validate(tmp_path):
    get_transmission_log().append_event("update", samples=2)
    for _ in range(2):
        assert not load_split(write_images(tmp_path, 2)).validation


def test_a_two_image_lab_gets_a_report_and_an_interrupted_choice_loses_nothing(federation, tmp_path):
    set_default_model("starter")
    federation.start_server(rounds=1, min_labs=1, local_epochs=1, batch_size=2)
    assert federation.add_client("other").start().wait_for_exit() == 0
    options = write_images(tmp_path / "images", 2)

    def cancel_training(event):
        if event.message.startswith("Training alone"):
            raise Cancelled

    interrupted = pull_global_model(federation.create_invite("small"), options, cancel_training)
    assert "was not finished" in interrupted.text
    assert find_model(interrupted.model).name == "global-round-1"

    result = pull_global_model("", options, ignore_progress)
    assert [row[0].removesuffix(" *") for row in result.report.rows] == list(Candidate)
    assert result.report.rows[0][0] == f"{Candidate.DEFAULT} *"
    assert result.is_worse
    assert "held-out cells of 2 images" in result.report.caption
    assert result.report.preview_titles == ["Your labels", "Before", "Alone", "Joined"]
    assert result.report.path.read_text(encoding="utf-8").count("data:image/png") == 8
    assert get_default_model_name() == "starter"
    assert not any("scores" in entry for entry in get_transmission_log().read_entries())

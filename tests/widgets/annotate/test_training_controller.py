from unittest.mock import create_autospec

import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.annotation.records import AnnotationStatus
from napari_fedcell.models import store
from napari_fedcell.tasks.training_process import TrainingSummary
from napari_fedcell.training.comparison import ModelComparison
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.widgets.annotate import training_controller
from napari_fedcell.widgets.annotate.training_controller import TrainingController, TrainingView


def create_comparison(lower_bound):
    return ModelComparison(
        score_title="AP50",
        before=0.5,
        after=0.8,
        interval=(lower_bound, 0.6),
        sample_count=12,
        sample_noun="cell",
    )


def test_the_error_about_missing_data_clears_when_an_image_is_finished(controller):
    training_jobs = SynchronousJobRunner()
    training = TrainingController(create_autospec(TrainingView, instance=True), controller, training_jobs)
    training.start_training("starter", TrainSettings())
    training.clear_outdated_error()
    assert "No image is finished" in training_jobs.message
    controller.set_status(AnnotationStatus.FINISHED)
    training.clear_outdated_error()
    assert not training_jobs.message


@pytest.mark.parametrize(("is_stopped", "expected_count"), [(False, 1), (True, 0)])
def test_images_finished_during_a_run_queue_one_more(controller, monkeypatch, is_stopped, expected_count):
    view = create_autospec(TrainingView, instance=True)
    training = TrainingController(view, controller, SynchronousJobRunner())

    def finish_two_images(*arguments):
        training.queue_training()
        training.queue_training()
        if is_stopped:
            training.stop_training()
        return TrainingSummary("starter", None, None, None)

    monkeypatch.setattr(training_controller, "train_in_child_process", finish_two_images)
    controller.set_status(AnnotationStatus.FINISHED)
    training.start_training("starter", TrainSettings())
    assert view.start_queued_training.call_count == expected_count


@pytest.mark.parametrize(
    ("baseline_name", "comparison", "expects_new_default", "expected_text"),
    [
        ("starter", create_comparison(0.1), True, "is better"),
        ("starter", create_comparison(-0.1), False, "no clear difference"),
        ("starter", None, False, "too few cells"),
        ("previous-default", create_comparison(0.1), False, "'starter' stays in use"),
    ],
)
def test_only_a_model_that_beats_the_current_default_replaces_it(
    controller, jobs, baseline_name, comparison, expects_new_default, expected_text
):
    starter = store.load_model("starter")
    weights = {name: array * 2 for name, array in starter.weights.items()}
    model_name = store.add_model(starter.derive_model(weights, starter.info.lineage[-1], name="trained"))
    training = TrainingController(create_autospec(TrainingView, instance=True), controller, jobs)
    training.apply_summary(baseline_name, TrainingSummary(model_name, 0.5, 0.8, comparison))
    assert store.get_default_model_name() == ("trained" if expects_new_default else "starter")
    assert expected_text in jobs.message

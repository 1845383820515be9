import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from napari_fedcell import FedcellError, api, load_model, train
from napari_fedcell.cli import app
from napari_fedcell.io.generated import write_site
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.tasks import training_run
from napari_fedcell.tasks.cells import task
from napari_fedcell.tasks.cells.scoring import PairedPredictions
from napari_fedcell.training import budget
from napari_fedcell.training.early_stopping import has_plateaued
from napari_fedcell.training.loop import Trainer, TrainProgress

OPTIONS = {"crop_size": 16, "batch_size": 1, "device": "cpu"}
STEP_SECONDS = 2
SCORING_SECONDS = 1


@pytest.fixture
def model():
    return create_unet_model((4, 4, 4, 4))


@pytest.fixture
def site(tmp_path):
    write_site(tmp_path / "site", "phase", 5, seed=0, shape=(64, 64), diameter=20)
    return tmp_path / "site"


@pytest.fixture
def hold_out(monkeypatch):
    monkeypatch.setattr(task, "is_sufficient_hold_out", lambda validation: True)


@pytest.fixture
def clock(monkeypatch):
    """A simulated clock that steps and scoring advance. It records each trainer's learning rates."""
    clock = SimpleNamespace(seconds=0.0, learning_rates={})
    clock.monotonic = lambda: clock.seconds
    run_step = Trainer._run_step
    evaluate_model = task.evaluate_cell_model
    add_labels = PairedPredictions.add_labels

    def run_timed_step(trainer, step_number, learning_rate):
        clock.seconds += STEP_SECONDS
        clock.learning_rates.setdefault(trainer, []).append(learning_rate)
        return run_step(trainer, step_number, learning_rate)

    def evaluate_timed_model(model, images, *arguments):
        clock.seconds += SCORING_SECONDS * len(images)
        return evaluate_model(model, images, *arguments)

    def add_timed_labels(*arguments):
        clock.seconds += 2 * SCORING_SECONDS
        add_labels(*arguments)

    for module in (api, budget, training_run):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Trainer, "_run_step", run_timed_step)
    monkeypatch.setattr(task, "evaluate_cell_model", evaluate_timed_model)
    monkeypatch.setattr(PairedPredictions, "add_labels", add_timed_labels)
    return clock


def script_validation_scores(monkeypatch, values):
    """The first of `values` is the initial model's. Returns the digests of the scored models."""
    digests = []

    def evaluate_model(model, *arguments):
        digests.append(model.digest)
        return dict.fromkeys(task.CellTask.metric_names, values[len(digests) - 1]) | {"loss": 0}

    monkeypatch.setattr(task, "evaluate_cell_model", evaluate_model)
    monkeypatch.setattr(training_run, "MIN_STEPS_PER_VALIDATION", 1)
    return digests


@pytest.mark.parametrize("is_cross_validated", [True, False])
def test_every_schedule_completes_within_the_budget(request, site, model, clock, is_cross_validated):
    if not is_cross_validated:
        request.getfixturevalue("hold_out")
    end_times = []

    def record_end_time(event):
        if event.remaining_seconds:
            end_times.append(clock.seconds + event.remaining_seconds)

    train(site, model=model, minutes=2, early_stopping=False, progress=record_end_time, **OPTIONS)
    assert 100 < clock.seconds <= 120
    assert end_times == pytest.approx([clock.seconds] * len(end_times), abs=8)
    assert len(end_times) > 30
    assert len(clock.learning_rates) == (3 if is_cross_validated else 1)
    for learning_rates in clock.learning_rates.values():
        assert learning_rates[-1] < 0.1 * max(learning_rates)


def test_a_stopped_run_is_cross_validated_within_the_stop_timeout(site, model, clock):
    stop_event = threading.Event()

    def stop_at_step_60(event):
        if isinstance(event, TrainProgress) and event.done == 59:
            stop_event.set()

    trained = train(site, model=model, stop_event=stop_event, progress=stop_at_step_60, **OPTIONS)
    main_run, *folds = clock.learning_rates.values()
    assert len(main_run) == 60
    assert STEP_SECONDS * sum(map(len, folds)) == pytest.approx(budget.STOP_TIMEOUT_SECONDS, abs=6)
    assert [fold[-1] for fold in folds] == pytest.approx([main_run[-1]] * 2, rel=0.25)
    assert "ap50" in trained.info.lineage[-1].scores


def test_a_budget_below_the_scoring_time_is_refused(site, model, clock, tmp_path):
    with pytest.raises(FedcellError, match=r"minutes=0\.2 leaves no time"):
        train(site, tmp_path / "new.safetensors", model, minutes=0.2, **OPTIONS)
    assert not (tmp_path / "new.safetensors").exists()


@pytest.mark.parametrize(("early_stopping", "validation_count", "kept_index"), [(True, 5, 2), (False, 8, 8)])
def test_a_plateau_keeps_the_best_model(
    site, model, hold_out, monkeypatch, early_stopping, validation_count, kept_index
):
    digests = script_validation_scores(monkeypatch, [0.1, 0.5, 0.7] + [0.6] * 6)
    trained = train(site, model=model, epochs=1, early_stopping=early_stopping, crop_size=64, batch_size=4)
    assert len(digests) == 1 + validation_count
    assert trained.digest == digests[kept_index]


def test_a_stop_request_keeps_the_best_model(site, model, hold_out, monkeypatch):
    digests = script_validation_scores(monkeypatch, [0.1, 0.7, 0.6])
    stop_event = threading.Event()
    thread_limits = set()
    initial_variable = os.environ.get("OMP_NUM_THREADS")

    def stop_after_validation(event):
        if isinstance(event, TrainProgress) and event.scores:
            thread_limits.add((torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]))
            stop_event.set()

    trained = train(
        site, model=model, epochs=1, threads=3, stop_event=stop_event, progress=stop_after_validation
    )
    assert trained.digest == digests[1] != digests[2]
    assert thread_limits == {(3, "3")}
    assert os.environ.get("OMP_NUM_THREADS") == initial_variable


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([(0.9, 0.5)] * 3, False),
        ([(0.9, 0.5)] * 4, True),
        ([(0.9, 0.5)] * 3 + [(0.8, 0.6)], False),
        ([(0.0, 0.0)] * 6, False),
    ],
)
def test_a_plateau_needs_every_metric_to_stall_above_zero(history, expected):
    assert has_plateaued(history) == expected


@pytest.mark.parametrize(("interrupted_steps", "is_written"), [({3}, True), ({1}, False), ({3, 4}, False)])
def test_only_a_single_interrupt_after_a_step_keeps_the_model(
    site, model, tmp_path, monkeypatch, interrupted_steps, is_written
):
    model.write_file(tmp_path / "start.safetensors")
    output_path = tmp_path / "new.safetensors"
    run_step = Trainer._run_step
    losses = []

    def run_interrupted_step(*arguments):
        losses.append(run_step(*arguments))
        if len(losses) in interrupted_steps:
            signal.raise_signal(signal.SIGINT)
        return losses[-1]

    monkeypatch.setattr(Trainer, "_run_step", run_interrupted_step)
    arguments = ["train", site, "--out", output_path, "--model", tmp_path / "start.safetensors"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 130
    assert output_path.exists() == is_written
    if is_written:
        assert "AP50 went from" in result.output
        assert load_model(output_path).digest != model.digest

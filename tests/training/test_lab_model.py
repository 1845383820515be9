"""The spatial hold-out, and the selection of a lab's model after a federation."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_cells import create_labels_strategy
from federation_harness import create_tiny_model
from hypothesis import given

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.datasets.strips import plan_strips, split_at_strip
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.scoring import count_reviewed_cells
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.tasks.lab_model import select_lab_model
from napari_fedcell.training.candidates import Candidate, select_candidate
from napari_fedcell.training.comparison import compare_outcomes
from napari_fedcell.training.settings import TrainSettings

SETTINGS = TrainSettings(batch_size=1, crop_size=32, learning_rate=1e-5)


def create_image(seed, name=None):
    pixels, labels = generate_cells(seed, shape=(128, 128), diameter=20)
    return LabelledImage(name or f"{seed}.tif", pixels.reshape(-1, 128, 128), labels)


def create_split(image_count):
    split = split_labelled_images(map(create_image, range(image_count)))
    split.hold_out_regions()
    return split


@given(create_labels_strategy())
def test_every_cell_either_trains_or_validates_whole(labels):
    image = LabelledImage("a.tif", labels[None], labels)
    training, validation = split_at_strip(image, plan_strips([image], {})[image.checksum])
    parts = [part.labels[part.reviewed_mask] for part in (training, validation) if part]
    assert sum(np.unique(part[part > 0]).size for part in parts) == image.areas.size
    assert sum(np.count_nonzero(part) for part in parts) == np.count_nonzero(labels)


@pytest.mark.parametrize("image_count", [1, 2, 4])
def test_a_small_lab_holds_out_a_quarter_of_its_cells_and_trains_on_every_image(image_count):
    split = create_split(image_count)
    training_count = count_reviewed_cells([sample.data for sample in split.training])
    validation_count = count_reviewed_cells([sample.data for sample in split.unseen_validation])
    assert len(split.training) == len(split.validation) == image_count
    assert validation_count / (training_count + validation_count) == pytest.approx(0.25, abs=0.06)


def test_planes_of_one_file_share_a_strip_and_new_labels_do_not_move_it():
    planes = [create_image(index, f"film.tif_t{index}") for index in range(2)]
    strips = plan_strips(planes, {})
    assert len({strip.start for strip in strips.values()}) == 1
    relabelled = [replace(plane, labels=plane.labels[::-1, ::-1]) for plane in planes]
    assert plan_strips(relabelled, {}) != strips
    assert plan_strips(relabelled, strips) == strips


@pytest.mark.parametrize(
    ("gained", "lost", "cell_count", "expected"),
    [(3, 2, 30, Candidate.GLOBAL), (8, 1, 30, Candidate.ALONE), (30, 20, 300, Candidate.ALONE)],
)
def test_the_preferred_candidate_wins_unless_a_gain_exceeds_its_noise(gained, lost, cell_count, expected):
    outcomes = [[0, 1, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1]]
    rows = np.repeat(outcomes, [gained, lost, cell_count - gained - lost], axis=0)
    comparison = compare_outcomes([rows], "AP50", cell_count, "cell")
    assert select_candidate(Candidate.GLOBAL, {Candidate.ALONE: comparison}) == expected


@pytest.mark.parametrize(
    ("candidate", "gained", "is_selected"),
    [(Candidate.ALONE, 30, False), (Candidate.ALONE, 50, True), (Candidate.DEFAULT, 30, True)],
)
def test_on_strips_only_training_alone_needs_a_larger_gain(candidate, gained, is_selected):
    rows = np.repeat([[0, 1, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1]], [gained, 20, 280 - gained], axis=0)
    comparisons = {candidate: compare_outcomes([rows], "AP50", 300, "cell")}
    assert (select_candidate(Candidate.GLOBAL, comparisons, has_strips=True) == candidate) == is_selected


def test_equal_candidates_give_the_blend_which_then_trains_on_all_cells():
    starter = load_model("starter")
    selection = select_lab_model(
        create_split(2), starter, SETTINGS, tuning_step_count=1, alone_step_count=1, start_model=starter
    )
    assert set(selection.evaluations.by_candidate) == set(Candidate) - {Candidate.DEFAULT}
    assert selection.winner == Candidate.GLOBAL_TUNED_BLEND
    assert selection.is_refitted
    assert selection.model.info.lineage[-1].parent == starter.digest != selection.model.digest


def test_training_alone_wins_against_a_broken_global_model():
    starter = load_model("starter")
    broken = Model(starter.info, create_tiny_model(starter.info.widths).weights)
    selection = select_lab_model(
        create_split(4), broken, SETTINGS, tuning_step_count=0, alone_step_count=1, start_model=starter
    )
    assert selection.winner == Candidate.ALONE
    assert selection.joined == Candidate.GLOBAL
    assert selection.model.info.lineage[-1].parent == starter.digest


@pytest.mark.parametrize(("is_trained", "expected"), [(False, Candidate.DEFAULT), (True, Candidate.GLOBAL)])
def test_a_default_that_trained_on_the_held_out_cells_cannot_win(is_trained, expected):
    split = create_split(4)
    starter = load_model("starter")
    default = Model(split.adapt_model_info(starter.info), starter.weights) if is_trained else starter
    selection = select_lab_model(
        split, create_tiny_model(), SETTINGS, tuning_step_count=0, default_model=default
    )
    assert selection.winner == expected
    assert selection.is_default_biased == is_trained

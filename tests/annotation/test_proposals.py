import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.annotation.proposals import CellProposer, ProposalSource, compute_checksum
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.built_in import STARTER_MODEL_PATH
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.resampling import SquareGrid
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings

IMAGE, TRUTH = generate_cells(3, shape=(128, 160), diameter=24)
SETTINGS = SegmentSettings(diameter=24)
CELL_MASK = (
    min(np.unique(TRUTH)[1:], key=lambda label: np.abs(np.argwhere(label == TRUTH) - (64, 80)).mean())
    == TRUTH
)
CELL_PIXELS = np.argwhere(CELL_MASK)
CLICK = Prompt(CELL_PIXELS.mean(axis=0, keepdims=True))
BOX = Prompt(np.array([CELL_PIXELS.min(axis=0) - 0.5, CELL_PIXELS.max(axis=0) + 0.5]), is_box=True)
STROKE = Prompt(0.8 * CELL_PIXELS[[0, -1]] + 0.2 * CLICK.points)


@pytest.fixture(scope="module")
def segmenter():
    return get_segmenter(load_model(STARTER_MODEL_PATH), "cpu")


@pytest.fixture(scope="module")
def proposer(segmenter):
    return CellProposer(IMAGE[None], segmenter, SETTINGS)


def apply_proposal(labels, proposal):
    labels = labels.copy()
    for edit in proposal.edits:
        labels[edit.indices] = edit.label
    return labels


def compute_iou(labels, proposal, expected_mask=CELL_MASK):
    mask = apply_proposal(labels, proposal) == proposal.edits[-1].label
    return (mask & expected_mask).sum() / (mask | expected_mask).sum()


@pytest.mark.parametrize("prompt", [CLICK, BOX, STROKE], ids=["click", "box", "stroke"])
def test_the_network_segments_the_cell_without_cached_flows(proposer, prompt):
    labels = TRUTH * ~CELL_MASK
    proposal = proposer.propose_cell(labels, prompt, set())
    assert proposal.source == ProposalSource.NETWORK
    assert compute_iou(labels, proposal) > 0.7


@pytest.mark.parametrize("row_step", [1, 2])
def test_cached_flows_give_a_cell_that_a_filter_dropped(segmenter, row_step):
    plane = IMAGE[None, ::row_step]
    grid = SquareGrid(row_factor=row_step)
    strict_settings = SegmentSettings(diameter=24 / grid.diameter_factor, min_size=10**4)
    result = segmenter.segment_plane(plane, strict_settings, grid=grid)
    proposer = CellProposer(plane, segmenter, strict_settings, result.flows, grid)
    proposal = proposer.propose_cell(result.labels, Prompt(CLICK.points / (row_step, 1)), set())
    assert proposal.source == ProposalSource.CACHED_FLOWS
    assert compute_iou(result.labels, proposal, CELL_MASK[::row_step]) > 0.7


def test_a_deleted_prediction_is_not_repeated_from_the_cache(segmenter):
    flows = segmenter.predict_flows(IMAGE[None], 24)
    proposer = CellProposer(IMAGE[None], segmenter, SETTINGS, flows)
    assert proposer.propose_cell(TRUTH * ~CELL_MASK, CLICK, set()).source == ProposalSource.NETWORK


def test_a_prompt_replaces_only_a_proposed_cell(proposer):
    labels = TRUTH * ~CELL_MASK
    pixels = np.nonzero(CLICK.create_default_mask(labels.shape, 16))
    labels[pixels] = 500
    with pytest.raises(FedcellError, match="already a cell"):
        proposer.propose_cell(labels, CLICK, set())
    proposal = proposer.propose_cell(labels, BOX, {compute_checksum(pixels)})
    assert proposal.edits[-1].label == 500
    assert compute_iou(labels, proposal) > 0.7


def test_a_box_on_a_blank_image_gives_its_ellipse(segmenter):
    proposer = CellProposer(np.zeros((1, 60, 60)), segmenter, SETTINGS)
    labels = np.zeros((60, 60), np.uint16)
    proposal = proposer.propose_cell(labels, Prompt(np.array([(10, 10), (30, 50)]), is_box=True), set())
    assert proposal.source == ProposalSource.PROMPT_SHAPE
    assert apply_proposal(labels, proposal).sum() == pytest.approx(np.pi * 10 * 20, rel=0.03)
    with pytest.raises(FedcellError, match="outside the image"):
        proposer.propose_cell(labels, Prompt(np.array([(-3, 10)])), set())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(-20, 150), st.floats(-20, 180)), min_size=1, max_size=3), st.booleans())
def test_no_prompt_changes_another_cell(proposer, points, is_box):
    labels = TRUTH * (TRUTH % 2)
    try:
        proposal = proposer.propose_cell(labels, Prompt(np.array(points), is_box and len(points) == 2), set())
    except FedcellError:
        return
    edited = apply_proposal(labels, proposal)
    np.testing.assert_array_equal(edited[labels > 0], labels[labels > 0])
    assert np.unique(edited[edited != labels]).tolist() == [labels.max() + 1]

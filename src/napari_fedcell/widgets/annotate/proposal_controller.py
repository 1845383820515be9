"""Adds the cells that the user clicks, one background job at a time. It imports neither Qt nor napari."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from napari_fedcell.annotation.editing import LabelEdit
from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.widgets.annotate.session import AnnotationSession
from napari_fedcell.widgets.common.job_runner import JobRunner

if TYPE_CHECKING:
    from napari_fedcell.annotation.proposals import CellProposal, CellProposer
    from napari_fedcell.segmentation.masks import Flows

DEFAULT_SHAPE_MESSAGE = "The model found no outline there, so the shape is a guess. Draw replaces it."


@dataclass(frozen=True)
class _ProposerInputs:
    """The proposer is reused for as long as these are equal. Sessions and flows compare by identity."""

    session: AnnotationSession
    flows: "Flows | None"
    model_name: str
    settings: SegmentSettings


@dataclass(eq=False)
class _SessionState:
    session: AnnotationSession
    requests: deque[tuple[_ProposerInputs, Prompt | None]] = field(default_factory=deque)
    proposed_cells: set[int] = field(default_factory=set)
    cached_proposer: "tuple[_ProposerInputs, CellProposer] | None" = None
    running_prompt: Prompt | None = None
    on_idle: Callable[[], None] | None = None


class ProposalController:
    """Queues the prompts, so that none is lost and each sees the cell that the previous one added.

    Call `start_next_job` whenever a job of `jobs` has ended, since a failed job has no callback.
    """

    def __init__(self, jobs: JobRunner, apply_edits: Callable[[list[LabelEdit]], None]) -> None:
        self._jobs = jobs
        self._apply_edits = apply_edits
        self._state: _SessionState | None = None

    def attach_session(self, session: AnnotationSession | None) -> None:
        """Discard the pending prompts and the cache of the previous session."""
        self._state = _SessionState(session) if session else None
        self._jobs.show_message("")

    def submit_prompt(
        self, prompt: Prompt | None, model_name: str, diameter: float | Literal["auto"]
    ) -> None:
        """Add the cell at `prompt`. With None, only load the model and prepare the plane."""
        if (state := self._state) is None:
            return
        cell_layer = state.session.cell_layer
        settings = SegmentSettings(diameter=diameter, channels=state.session.project.channels)
        state.requests.append(
            (_ProposerInputs(state.session, cell_layer.flows, model_name, settings), prompt)
        )
        self.start_next_job()

    def call_after_prompts(self, callback: Callable[[], None]) -> None:
        """Call `callback` once every submitted prompt is processed, unless the session changes first."""
        state = self._state
        if state and (state.running_prompt or any(prompt for _, prompt in state.requests)):
            state.on_idle = callback
        else:
            callback()

    def start_next_job(self) -> None:
        state = self._state
        if state is None or self._jobs.is_busy:
            return
        if not state.requests:
            state.running_prompt = None
            if callback := state.on_idle:
                state.on_idle = None
                callback()
            return
        inputs, prompt = state.requests.popleft()
        state.running_prompt = prompt
        labels = state.session.cell_layer.labels.copy()

        def propose_cell(progress: ProgressCallback) -> "CellProposal | None":
            if state.cached_proposer is None or state.cached_proposer[0] != inputs:
                state.cached_proposer = (inputs, _create_proposer(inputs, progress))
            proposer = state.cached_proposer[1]
            return proposer.propose_cell(labels, prompt, state.proposed_cells) if prompt else None

        def apply_proposal(proposal: "CellProposal | None") -> None:
            if proposal is None or state is not self._state:
                return
            if np.array_equal(labels, state.session.cell_layer.labels):
                self._apply_proposal(state, proposal)
            else:  # an edit or a prediction during the job may have labelled the proposal's pixels
                state.requests.appendleft((inputs, prompt))
                self.start_next_job()

        self._jobs.start_job(propose_cell, apply_proposal, message="")

    def _apply_proposal(self, state: _SessionState, proposal: "CellProposal") -> None:
        from napari_fedcell.annotation.proposals import ProposalSource, compute_checksum

        self._apply_edits(proposal.edits)
        added = proposal.edits[-1]
        state.proposed_cells.add(compute_checksum(added.indices))
        if proposal.source == ProposalSource.PROMPT_SHAPE:
            cell_layer = state.session.cell_layer
            self._jobs.show_message(DEFAULT_SHAPE_MESSAGE)
            self._jobs.clear_message_when(
                lambda: bool((cell_layer.labels[added.indices] != added.label).any())
            )


def _create_proposer(inputs: _ProposerInputs, progress: ProgressCallback) -> "CellProposer":
    from napari_fedcell.annotation.proposals import CellProposer
    from napari_fedcell.segmentation.pipeline import select_channels
    from napari_fedcell.segmentation.resampling import SquareGrid
    from napari_fedcell.segmentation.segmenter import get_segmenter

    image = inputs.session.plane
    model = load_model(inputs.model_name, progress)
    channels, _ = select_channels(image, model.info, inputs.settings.channels)
    proposer = CellProposer(
        image.plane(channels),
        get_segmenter(model),
        inputs.settings.adapt_to_model(model.info),
        inputs.flows,
        SquareGrid.from_pixel_size(image.pixel_size),
    )
    proposer.warm_up()
    return proposer

"""The finished rounds on disk: each round's model, optimiser state and scores."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import Field

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.messages import Scores
from napari_fedcell.federation.protocol.optimiser_state import deserialise_state, serialise_state
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.strategies.base import OptimizerState
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.model import Model
from napari_fedcell.training.model_selection import select_best_round
from napari_fedcell.utils.storage import Settings, VersionedRecord, write_bytes


class ClientContribution(Settings):
    samples: int
    loss: float | None


class RoundRecord(Settings):
    """Round 0 is the starting model."""

    number: int
    model: str
    strategy: str = ""
    finished: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds: float = 0.0
    labs: dict[str, ClientContribution] = Field(default_factory=dict)
    available_samples: dict[str, int] = Field(default_factory=dict)
    """The sample count of each lab that was ready when the round started."""
    data_revisions: dict[str, str] = Field(default_factory=dict)
    """The same labs' `HeartbeatRequest.data_revision`."""
    left_out: dict[str, str] = Field(default_factory=dict)
    """The labs that were sent the round's message and were excluded, with the formatted `Exclusion`."""
    scores: dict[str, Scores] = Field(default_factory=dict)
    """Each lab's scores of this round's model on its validation images."""

    def compute_mean_score(self, plan: FederationPlan) -> float | None:
        """The mean over labs of the task's primary metric."""
        name = plan.task_spec.metric_names[0]
        values = [scores[name] for scores in self.scores.values() if name in scores]
        return fmean(values) if values else None


class _RoundIndex(VersionedRecord):
    rounds: list[RoundRecord]


class RoundHistory:
    """A round is finished once the index names it, which is written last. Only one process writes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.rounds = _RoundIndex.read_json(directory / "index.json").rounds

    @staticmethod
    def has_index(directory: Path) -> bool:
        return (directory / "index.json").exists()

    @staticmethod
    def has_trained_rounds(directory: Path) -> bool:
        return any(path.name != _get_file_name(0) for path in directory.glob("round-*.safetensors"))

    @classmethod
    def create(cls, directory: Path, model: Model) -> Self:
        if cls.has_trained_rounds(directory):
            raise FedcellError(
                f"{directory / 'index.json'} is missing, but the directory contains trained rounds. "
                "Restore the file, or move the directory away to start again."
            )
        model.write_file(directory / _get_file_name(0))
        _RoundIndex(rounds=[RoundRecord(number=0, model=model.digest)]).write_json(directory / "index.json")
        return cls(directory)

    @classmethod
    def resume_or_create(cls, directory: Path, model: Model) -> Self:
        return cls(directory) if cls.has_index(directory) else cls.create(directory, model)

    @property
    def last_round(self) -> RoundRecord:
        return self.rounds[-1]

    def find_best_round(self, plan: FederationPlan) -> int | None:
        """The retained round with the best scores, since the start of the current cycle.

        Earlier rounds were scored on other validation data. The selection is published, so it never depends
        on the scores of fewer than `plan.min_labs` labs.
        """
        cycle_start = plan.compute_cycle_end(self.last_round.number) - plan.rounds
        metric = plan.task_spec.metric_names[0]
        scores_by_round = {}
        for record in self.rounds[max(cycle_start, 1) :]:
            is_scored = len(record.scores) >= plan.min_labs and record.compute_mean_score(plan)
            if is_scored and self.get_model_path(record.number).exists():
                scores = {name: client_scores.get(metric, 0) for name, client_scores in record.scores.items()}
                scores_by_round[record.number] = scores
        return select_best_round(scores_by_round, plan.min_labs)

    def count_rounds_with(self, lab: str, sample_count: int, data_revision: str) -> int:
        """The number of rounds to which `lab` brought `data_revision` and `sample_count` or more samples."""
        return sum(
            record.available_samples.get(lab, -1) >= sample_count
            and record.data_revisions.get(lab, data_revision) == data_revision
            for record in self.rounds
        )

    def get_model_path(self, number: int) -> Path:
        return self.directory / _get_file_name(number)

    def list_retained_rounds(self) -> list[int]:
        return [record.number for record in self.rounds if self.get_model_path(record.number).exists()]

    def load_model(self, number: int) -> Model:
        model = read_model(self.get_model_path(number))
        if model.digest != self.rounds[number].model:
            raise FedcellError(f"{self.get_model_path(number)} does not have the digest of round {number}.")
        return model

    def load_optimiser_state(self, strategy: str) -> OptimizerState:
        """The optimiser's state after the last round; empty if that round used another strategy."""
        if self.last_round.strategy != strategy:
            return {}
        path = self.directory / _get_file_name(self.last_round.number, "optimiser")
        try:
            return deserialise_state(path.read_bytes(), self.last_round.model)
        except (OSError, ValueError) as error:
            raise FedcellError(
                f"{path} is missing or damaged: {error}. Restore it, or roll back a round."
            ) from error

    def add_round(
        self, record: RoundRecord, serialised_model: bytes, optimiser_state: OptimizerState
    ) -> None:
        write_bytes(self.get_model_path(record.number), serialised_model)
        state = serialise_state(optimiser_state, record.model)
        write_bytes(self.directory / _get_file_name(record.number, "optimiser"), state)
        self._write_index([*self.rounds[: record.number], record])

    def add_scores(self, scores: dict[str, Scores]) -> None:
        """Add labs' scores of the last round's model."""
        merged_scores = self.last_round.scores | {lab: values for lab, values in scores.items() if values}
        if merged_scores != self.last_round.scores:
            self._write_index(
                [*self.rounds[:-1], self.last_round.model_copy(update={"scores": merged_scores})]
            )

    def roll_back(self, number: int) -> None:
        """Make round `number` the last one."""
        retained_rounds = self.list_retained_rounds()
        if number not in retained_rounds:
            retained_list = ", ".join(map(str, retained_rounds))
            raise FedcellError(f"There is no model of round {number}. Kept: {retained_list}.")
        self.load_model(number)
        self._write_index(self.rounds[: number + 1])

    def prune_checkpoints(self, keep_count: int, best_round: int | None = None) -> None:
        """Delete temporary files, and all checkpoints but round 0, `best_round` and the last `keep_count`."""
        numbers = {0, best_round or 0, *(record.number for record in self.rounds[-keep_count:])}
        retained_names = {
            _get_file_name(number, part) for number in numbers for part in ("model", "optimiser")
        }
        for pattern in ("round-*.safetensors", ".*.safetensors", ".*.json"):
            for path in self.directory.glob(pattern):
                if path.name not in retained_names:
                    with suppress(OSError):  # a backup may hold it open; the next round tries again
                        path.unlink()

    def _write_index(self, rounds: list[RoundRecord]) -> None:
        _RoundIndex(rounds=rounds).write_json(self.directory / "index.json")
        self.rounds = rounds


def _get_file_name(number: int, part: str = "model") -> str:
    return f"round-{number:04d}-{part}.safetensors"

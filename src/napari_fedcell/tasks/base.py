"""The `Task` interface: what training, prediction, a federation and a study need from a learning problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from napari_fedcell.datasets.dataset import Dataset, Sample, SampleT
from napari_fedcell.datasets.grouping import METADATA_FILE_NAME
from napari_fedcell.datasets.labelled_images import MIN_IMAGES_FOR_VALIDATION, VALIDATION_FRACTION
from napari_fedcell.datasets.splits import Fold, group_samples, split_by_source
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Channels
from napari_fedcell.measurement.metrics import average_scores
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.training.comparison import ModelComparison, PairedEvaluation, compare_outcomes
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import SCORE_TITLES, format_name_list

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from napari_fedcell.reporting.report import ReportSection
    from napari_fedcell.tasks.prediction import PredictFunction
    from napari_fedcell.training.loop import TrainingObjective

NetworkOptions = Mapping[str, Any]
"""The settings of a network and its input, as a user gives them or a model file holds them."""


@dataclass(frozen=True)
class DatasetRequest:
    """What to load: `directory`, read as the network `options` or the model `info` need it."""

    directory: Path
    options: NetworkOptions = field(default_factory=dict)
    info: ModelInfo | None = None
    channels: Channels = ()
    axes: str | None = None


@dataclass(frozen=True)
class SampleEvaluation:
    scores: dict[str, float]
    render_prediction: Callable[[], np.ndarray]
    """Draws the prediction over the image: (Y, X, 3), uint8."""
    extra_columns: dict[str, str] = field(default_factory=dict)
    """More columns for the table of scores."""
    labels: tuple[np.ndarray, np.ndarray] | None = None
    """The true and the predicted labels, of a task that compares models object by object."""


@dataclass(frozen=True)
class ModelPair:
    """Two models that a study compares on `sites`."""

    model: str
    against: str
    sites: tuple[str, ...]
    title: str


class Task(ABC, Generic[SampleT]):
    """A learning problem: its data, network, loss, scores and prediction. Its `TaskSpec` names it.

    A task holds no state. `SampleT` is the type of `Sample.data`. Only the abstract methods are required.

    Attributes
    ----------
    metric_names
        Every score that `evaluate_samples` may give.
    primary_metrics
        The scores that a report leads with. Curves, tables by site and comparisons use the first.
    input_suffixes
        The files that `fedcell predict` reads. Empty if the task cannot predict.
    reads_metadata_table, uses_crop_size
        Whether a labels.csv, and `TrainSettings.crop_size`, have an effect.
    """

    metric_names: tuple[str, ...]
    primary_metrics: tuple[str, ...]
    sample_noun = "image"
    input_suffixes: tuple[str, ...] = ()
    reads_metadata_table = True
    uses_crop_size = False

    # Data

    @abstractmethod
    def load_samples(
        self, directory: Path, options: NetworkOptions, progress: ProgressCallback
    ) -> list[Sample[SampleT]]:
        """Every sample in `directory`, including those with an `exclusion`."""

    def mark_duplicates(self, samples: list[Sample[SampleT]]) -> list[Sample[SampleT]]:
        """`samples` in order, of which more may now have an `exclusion`."""
        return samples

    def load_dataset(self, request: DatasetRequest, progress: ProgressCallback) -> Dataset[SampleT]:
        """One lab's usable samples. Raises `FedcellError` if there are none."""
        if request.channels or request.axes:
            raise FedcellError("Channels and axes are for cells. Omit them for this model's task.")
        samples = self.mark_duplicates(self.load_samples(request.directory, request.options, progress))
        excluded = [sample for sample in samples if sample.exclusion]
        warnings = [
            f"Left out ({len(group):,}), {category}: {format_name_list([sample.name for sample in group])}."
            for category, group in group_samples(excluded, lambda sample: sample.exclusion_category).items()
        ]
        if len(excluded) == len(samples):
            raise FedcellError(f"Nothing in {request.directory} can be used. {' '.join(warnings)}")
        return Dataset([sample for sample in samples if not sample.exclusion], warnings)

    def split_samples(
        self, samples: Sequence[Sample[SampleT]], fingerprints: Collection[int]
    ) -> Fold[Sample[SampleT]]:
        """Hold out validation samples. `fingerprints` identify those that the initial model trained on."""
        fraction = VALIDATION_FRACTION if len(samples) >= MIN_IMAGES_FOR_VALIDATION else 0
        return Fold(*split_by_source(samples, fraction))

    def create_folds(
        self,
        samples: Sequence[Sample[SampleT]],
        validation: Sequence[Sample[SampleT]],
        fingerprints: Collection[int],
    ) -> list[Fold[Sample[SampleT]]]:
        """Cross-validation folds to use if `validation` is too small to compare models on."""
        return []

    def describe_samples(self, samples: Sequence[Sample[SampleT]]) -> list[str]:
        """Sentences by which users can check that their data were read correctly."""
        return []

    def describe_split(
        self,
        samples: Sequence[Sample[SampleT]],
        validation: Sequence[Sample[SampleT]],
        is_cross_validated: bool,
    ) -> list[str]:
        example = (
            f"For example, {samples[-1].name} is taken as of '{samples[-1].source}'; "
            f"a {METADATA_FILE_NAME} can say otherwise."
        )
        held_out = "None is held out to judge the new model: there are too few patients."
        if validation:
            names = format_name_list([sample.name for sample in validation])
            held_out = f"Held out by patient to judge the new model: {names}."
        return [*self.describe_samples(samples), example, held_out]

    # Network and training

    @abstractmethod
    def create_model_info(self, options: NetworkOptions, samples: Sequence[Sample[SampleT]]) -> ModelInfo:
        """The description of a new model. On a server, `samples` is empty."""

    @abstractmethod
    def build_network(self, info: ModelInfo) -> "nn.Module":
        """The network with random weights. It reads no file and contacts no host."""

    def create_model(
        self, options: NetworkOptions, seed: int, samples: Sequence[Sample[SampleT]] = ()
    ) -> Model:
        from napari_fedcell.models.network import initialise_model

        info = self.create_model_info(options, samples)
        return initialise_model(info, lambda: self.build_network(info), seed)

    @abstractmethod
    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        """The element count of the largest layer for one example, by which a lab bounds a plan's memory."""

    @abstractmethod
    def create_objective(
        self, samples: Sequence[Sample[SampleT]], model: Model, progress: ProgressCallback
    ) -> "TrainingObjective":
        """The examples and the loss for the training loop."""

    @abstractmethod
    def compute_steps_per_epoch(
        self, samples: Sequence[Sample[SampleT]], crop_size: int, batch_size: int
    ) -> float: ...

    def adapt_model_info(self, info: ModelInfo, training_data: Dataset[SampleT]) -> ModelInfo:
        """`info` with the prediction defaults that suit `training_data`."""
        return info

    # Scores

    @abstractmethod
    def evaluate_samples(
        self, model: Model, samples: Sequence[Sample[SampleT]], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        """One evaluation for each of `samples`, in order."""

    def evaluate_model(
        self, model: Model, samples: Sequence[Sample[SampleT]], device: str, progress: ProgressCallback
    ) -> dict[str, float]:
        """Mean scores over `samples`, which must not be empty."""
        evaluations = self.evaluate_samples(model, samples, device, progress)
        return average_scores([evaluation.scores for evaluation in evaluations])

    def compare_models(
        self,
        baseline: Model,
        candidates: Iterable[tuple[Model, Sequence[Sample[SampleT]]]],
        device: str,
        progress: ProgressCallback,
    ) -> PairedEvaluation | None:
        """Compare `baseline` with each fold's candidate on its validation samples. None without samples."""
        samples: list[Sample[SampleT]] = []
        before: list[SampleEvaluation] = []
        after: list[SampleEvaluation] = []
        for candidate, validation in candidates:
            samples += validation
            before += self.evaluate_samples(baseline, validation, device, progress)
            after += self.evaluate_samples(candidate, validation, device, progress)
        if not samples:
            return None
        return PairedEvaluation(
            average_scores([item.scores for item in before]),
            average_scores([item.scores for item in after]),
            self.compare_evaluations(samples, before, after),
        )

    def compare_evaluations(
        self,
        samples: Sequence[Sample[SampleT]],
        before: Sequence[SampleEvaluation],
        after: Sequence[SampleEvaluation],
    ) -> ModelComparison:
        """Compare two models' evaluations of `samples` by the first of `primary_metrics`."""
        metric = self.primary_metrics[0]
        outcomes = np.array(
            [(old.scores[metric], 1, new.scores[metric], 1) for old, new in zip(before, after, strict=True)]
        )
        patients = group_samples(range(len(samples)), lambda i: f"{samples[i].site}/{samples[i].source}")
        clusters = [outcomes[indices] for indices in patients.values()]
        title = f"{SCORE_TITLES[metric]} per patient"
        return compare_outcomes(clusters, title, len(samples), self.sample_noun)

    # Prediction

    def get_input_name(self, path: Path) -> str | None:
        """The name of a file's results; None if the file is a mask or an earlier result."""
        return path.stem

    def create_predict_function(self, model: Model, device: str) -> "PredictFunction":
        """Required if `input_suffixes` is not empty."""
        raise NotImplementedError

    def measure_edited_output(self, path: Path) -> dict[str, Any]:
        """The values in predictions.csv that follow from the output file `path`, which a user edited."""
        return {}

    # Studies

    @abstractmethod
    def render_ground_truth(self, sample: Sample[SampleT]) -> np.ndarray:
        """The labels drawn over the image: (Y, X, 3), uint8."""

    def shrink_sample(self, sample: Sample[SampleT]) -> Sample[SampleT]:
        """A crop that is small enough for `--quick`."""
        return sample

    def get_class_label(self, sample: Sample[SampleT]) -> str:
        """The class by which a label-skew partition sorts samples."""
        return sample.category

    def build_report_sections(
        self, scores: "pd.DataFrame", pairs: Sequence[ModelPair]
    ) -> dict[str, "ReportSection"]:
        """More report sections from the rows of scores.csv, by the name of each section's CSV file."""
        return {}

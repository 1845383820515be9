"""Loading a study's samples and splitting them by patient or source image."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.grouping import is_metadata_table
from napari_fedcell.datasets.splits import (
    assign_folds,
    assign_sources,
    group_by_site,
    hash_name,
    split_by_source,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model
from napari_fedcell.simulation.study import DatasetLayout, Study
from napari_fedcell.tasks.base import NetworkOptions, Task
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.text import normalise_name

DEFAULT_SITE_NAME = "all"
QUICK_RUN_SITE_COUNT = 7
QUICK_RUN_SAMPLE_COUNT = 56
QUICK_RUN_EVALUATION_COUNT = 140  # over all arms


@dataclass(frozen=True)
class StudyData:
    baseline: list[Sample]
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]
    excluded: Sequence[Sample] = ()

    @property
    def splits(self) -> dict[str, list[Sample]]:
        return {
            "baseline": self.baseline,
            "train": self.train,
            "validation": self.validation,
            "test": self.test,
        }

    @property
    def samples(self) -> list[Sample]:
        return [sample for part in self.splits.values() for sample in part]

    def compute_digest(self) -> str:
        parts = self.splits.values()
        identifiers = [
            [(sample.site, sample.name, sample.digest, sample.label_digest) for sample in part]
            for part in parts
        ]
        return hashlib.sha256(ascii(identifiers).encode()).hexdigest()


def load_study_folds(
    study: Study,
    directory: Path,
    progress: ProgressCallback = ignore_progress,
    initial_model: Model | None = None,
) -> list[StudyData]:
    """Return the splits of each of `study.folds`. They depend only on the samples, not on arm or seed."""
    layout = _choose_layout(study, directory)
    task = load_task(study.task)
    patterns = layout.baseline, layout.train, layout.test
    options = initial_model.info.settings if initial_model else study.get_network_options(study.arms[0])
    options = options | ({"channels": list(layout.channels)} if layout.channels else {})
    parts = [_load_samples(task, directory, pattern, options, progress) for pattern in patterns]
    marked = iter(task.mark_duplicates([sample for part in parts for sample in part]))
    parts = [[next(marked) for _ in part] for part in parts]
    excluded = [sample for part in parts for sample in part if sample.exclusion_reason]
    usable = [[sample for sample in part if not sample.exclusion_reason] for part in parts]
    baseline, train, test = assign_sources(usable, study.source)
    if study.folds > 1:
        _check_no_leakage(train, test, directory)
        splits = _split_into_folds([*train, *test], study.folds, directory)
    else:
        splits = [(train, test) if layout.test else split_by_source(train, study.test_share)]
    return [
        _prepare_fold(study, StudyData(baseline, train, [], test, excluded), directory)
        for train, test in splits
    ]


def _split_into_folds(
    samples: Sequence[Sample], fold_count: int, directory: Path
) -> list[tuple[list[Sample], list[Sample]]]:
    """Return the training and test samples of each fold."""
    fold_indices = assign_folds(samples, fold_count)
    if (source_count := len(set(fold_indices.values()))) < fold_count:
        raise FedcellError(
            f"folds={fold_count} needs as many patients or source images, and {directory} has {source_count}."
        )
    return [
        (
            [sample for sample in samples if fold_indices[sample] != index],
            [sample for sample in samples if fold_indices[sample] == index],
        )
        for index in range(fold_count)
    ]


def _prepare_fold(study: Study, data: StudyData, directory: Path) -> StudyData:
    """Check `data` for leakage, select the training sites and hold out the validation samples."""
    _check_no_leakage([*data.baseline, *data.train], data.test, directory)
    sites = study.select_sites(group_by_site(data.train))
    train = [sample for sample in data.train if sample.site in sites]
    train, validation = split_by_source(train, study.validation_share)
    if not (validation if study.score_on == "validation" else data.test):
        raise FedcellError(
            f"No site in {directory} has two patients or source images, so none can be set aside."
        )
    data = dataclasses.replace(data, train=train, validation=validation)
    return _shrink_data(data, study, load_task(study.task)) if study.is_trial else data


def _shrink_data(data: StudyData, study: Study, task: Task) -> StudyData:
    """Return the few small samples of a `--quick` run."""
    client_count = max(getattr(arm.partition, "labs", 1) for arm in study.arms)
    named_sites = [site for arm in study.arms if not isinstance(arm.outside, int) for site in arm.outside]
    training_sites = study.select_sites(group_by_site(data.train), study.seeds[0])[:QUICK_RUN_SITE_COUNT]
    sites = {*named_sites, *training_sites}
    scored_sites = {*sites, *list(group_by_site(data.test))[:QUICK_RUN_SITE_COUNT]}
    training_count = max(QUICK_RUN_SAMPLE_COUNT, 2 * client_count)
    evaluation_count = min(QUICK_RUN_EVALUATION_COUNT // len(study.arms), QUICK_RUN_SAMPLE_COUNT // 4)

    def filter_sites(samples: list[Sample], names: set[str] = sites) -> list[Sample]:
        return [sample for sample in samples if sample.site in names]

    def shrink_split(samples: list[Sample], count: int) -> list[Sample]:
        return list(map(task.shrink_sample, subsample_by_site(samples, count)))

    return StudyData(
        baseline=shrink_split(data.baseline, training_count),
        train=shrink_split(filter_sites(data.train), training_count),
        validation=shrink_split(filter_sites(data.validation), evaluation_count),
        test=shrink_split(filter_sites(data.test, scored_sites), evaluation_count),
        excluded=data.excluded,
    )


def subsample_by_site(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Return about `max_count` samples, balanced over the sites as far as their sizes allow."""
    sites = [
        sorted(site_samples, key=lambda sample: hash_name(sample.name))
        for site_samples in group_by_site(samples).values()
    ]
    count_per_site = math.ceil(max_count / max(len(sites), 1))
    while sum(min(len(site_samples), count_per_site) for site_samples in sites) < min(
        max_count, len(samples)
    ):
        count_per_site += 1
    return [sample for site_samples in sites for sample in site_samples[:count_per_site]]


def _choose_layout(study: Study, directory: Path) -> DatasetLayout:
    if not directory.exists():
        raise FedcellError(f"There is no directory {directory}.")
    patterns_by_layout = [
        [part for part in (candidate.baseline, candidate.train, candidate.test) if part]
        for candidate in study.layouts
    ]
    for layout, patterns in zip(study.layouts, patterns_by_layout, strict=True):
        if all(_find_sites(directory, pattern) for pattern in patterns):
            _check_layout_coverage(directory, layout.train, study)
            if parts := {"train", "test"} & set(map(normalise_name, _find_sites(directory, layout.train))):
                raise FedcellError(
                    f"In {directory}, this study would take the directory '{min(parts)}' as a site."
                )
            return layout
    expected = "; or ".join(", ".join(patterns) for patterns in patterns_by_layout)
    raise FedcellError(
        f"{directory} lacks the directories that this study reads, where * is a site: {expected}."
    )


def _check_layout_coverage(directory: Path, pattern: str, study: Study) -> None:
    """Raise if the layout would skip a site or a table of patients."""
    prefix, wildcard, _ = pattern.partition("*")
    sites = _find_sites(directory, pattern)
    if wildcard and (incomplete_sites := _find_sites(directory, f"{prefix}*").keys() - sites.keys()):
        raise FedcellError(
            f"In {directory}, {min(incomplete_sites)} lacks the other sites' {pattern}. Add that, or move it."
        )
    if not load_task(study.task).reads_metadata_table:
        return
    ancestors = {
        parent for path in sites.values() for parent in path.parents if parent.is_relative_to(directory)
    }
    if tables := [file for parent in ancestors for file in parent.iterdir() if is_metadata_table(file)]:
        raise FedcellError(
            f"{min(tables)} is above the directories that this study reads one by one ({pattern}). "
            "Give each of them its own table."
        )


def _find_sites(directory: Path, pattern: str) -> dict[str, Path]:
    prefix, wildcard, suffix = pattern.partition("*")
    if not wildcard:
        path = _resolve_path(directory, pattern)
        return {DEFAULT_SITE_NAME: path} if path.exists() else {}
    sites = sorted(
        path for path in _resolve_path(directory, prefix).glob("*") if not path.name.startswith((".", "__"))
    )
    directories = {site.name: _resolve_path(site, suffix.lstrip("/")) for site in sites}
    return {name: path for name, path in directories.items() if path.is_dir()}


def _resolve_path(directory: Path, relative: str) -> Path:
    """Resolve `relative` below `directory`, ignoring letter case."""
    for part in PurePosixPath(relative).parts:
        matches = (path for path in directory.glob("*") if normalise_name(path.name) == normalise_name(part))
        directory = (
            directory / part if (directory / part).exists() else min(matches, default=directory / part)
        )
    return directory


def _load_samples(
    task: Task, directory: Path, pattern: str | None, options: NetworkOptions, progress: ProgressCallback
) -> list[Sample]:
    return [
        dataclasses.replace(sample, site=site)
        for site, path in (_find_sites(directory, pattern) if pattern else {}).items()
        for sample in task.load_samples(path, options, progress)
    ]


def _check_no_leakage(training: Sequence[Sample], test: Sequence[Sample], directory: Path) -> None:
    samples_by_digest = {sample.digest: sample for sample in training}
    sources = {(sample.site, sample.source): sample for sample in training}
    for sample in test:
        if duplicate := samples_by_digest.get(sample.digest):
            raise FedcellError(
                f"In {directory}, the test case {sample.name} of {sample.site} is the same image as the "
                f"training case {duplicate.name} of {duplicate.site}. Remove one of them."
            )
        if duplicate := sources.get((sample.site, sample.source)):
            raise FedcellError(
                f"In {directory}, the test case {sample.name} and the training case {duplicate.name} of "
                f"{sample.site} seem to share the source '{sample.source}'. Move one, or name the sources: "
                "for cells in the study's `source`, and otherwise in a labels.csv."
            )

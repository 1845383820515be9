"""Holding samples out, so that no patient or source image is in two parts of a split."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.grouping import SOURCE_PATTERN, guess_source_from_file_name

ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class Fold(Generic[ItemT]):
    training: Sequence[ItemT]
    validation: Sequence[ItemT]


def group_samples(samples: Iterable[ItemT], key: Callable[[ItemT], str]) -> dict[str, list[ItemT]]:
    groups: dict[str, list[ItemT]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    return groups


def group_by_site(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    return group_samples(samples, lambda sample: sample.site)


def group_by_source(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    return group_samples(samples, lambda sample: sample.source)


def hash_name(name: str) -> bytes:
    """A pseudo-random sort key, so that an order changes little as names are added."""
    return hashlib.sha256(name.encode(errors="replace")).digest()


def split_by_source(samples: Sequence[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """(remaining, held out): about `fraction` of each site and class in whole sources, but never all."""
    held_out = {
        (site, source)
        for site, site_samples in group_by_site(samples).items()
        for stratum in _stratify_by_class(site_samples)
        for source in _select_sources(stratum, fraction)
    }
    return (
        [sample for sample in samples if (sample.site, sample.source) not in held_out],
        [sample for sample in samples if (sample.site, sample.source) in held_out],
    )


def assign_folds(samples: Sequence[Sample], fold_count: int) -> dict[Sample, int]:
    """Return each sample's fold index. Sources stay whole, and each site and class is spread evenly."""
    fold_indices: dict[Sample, int] = {}
    total_sizes: Counter[int] = Counter()
    for site_samples in group_by_site(samples).values():
        for stratum in _stratify_by_class(site_samples):
            sizes: Counter[int] = Counter()
            groups = group_by_source(stratum).values()
            for group in sorted(groups, key=lambda group: (-len(group), hash_name(group[0].source))):
                _, _, index = min((sizes[index], total_sizes[index], index) for index in range(fold_count))
                sizes[index] += len(group)
                total_sizes[index] += len(group)
                fold_indices |= dict.fromkeys(group, index)
    return fold_indices


def _stratify_by_class(samples: Sequence[Sample]) -> Iterable[list[Sample]]:
    """A source with several classes counts for the class that the fewest sources have."""
    classes = {
        source: {sample.category for sample in group} for source, group in group_by_source(samples).items()
    }
    source_counts = Counter(name for names in classes.values() for name in names)
    rarest = {source: min(sorted(names), key=source_counts.__getitem__) for source, names in classes.items()}
    return group_samples(samples, lambda sample: rarest[sample.source]).values()


def _select_sources(samples: Sequence[Sample], fraction: float) -> list[str]:
    sizes = Counter(sorted((sample.source for sample in samples), key=hash_name))
    missing_count = fraction * len(samples)
    selected: list[str] = []
    for source, size in sizes.items():
        if size < 2 * missing_count and len(selected) < len(sizes) - 1:
            missing_count -= size
            selected.append(source)
    if fraction and not selected and len(sizes) > 1:
        selected.append(min(sizes, key=sizes.__getitem__))
    return selected


def assign_sources(
    parts: list[list[Sample]], pattern: re.Pattern[str] = SOURCE_PATTERN
) -> list[list[Sample]]:
    """Guess the missing sources. A match that a whole site shares, as in img_1 to img_40, is ignored."""
    guesses = {
        sample: guess_source_from_file_name(sample.file_name, pattern) for part in parts for sample in part
    }
    uniform_sites = {
        site
        for site, samples in group_by_site(guesses).items()
        if len({guesses[sample] for sample in samples}) == 1
    }

    def get_source(sample: Sample) -> str:
        if sample.source:
            return sample.source
        if guesses[sample] and sample.site not in uniform_sites:
            return guesses[sample]
        # Single images go by their pixels, since train/ and test/ may use the same names.
        return sample.digest if sample.file_name == sample.name else sample.file_name

    return [[dataclasses.replace(sample, source=get_source(sample)) for sample in part] for part in parts]

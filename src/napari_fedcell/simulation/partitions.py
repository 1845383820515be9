"""Partitioning training samples among clients. A new partitioner is listed in `AnyPartitioner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.splits import group_by_site, group_by_source
from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import Settings
from napari_fedcell.utils.text import format_count

ClassLabelGetter = Callable[[Sample], str]


@dataclass(frozen=True)
class ClientPartition:
    client_name: str
    samples: Sequence[Sample]
    site: str | None = None
    """The site on which the client's model is scored. None means all sites."""
    is_scored: bool = True
    """Whether the study scores this client's model."""


class SitePartitioner(Settings):
    kind: Literal["sites"] = "sites"

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        return [ClientPartition(site, group, site) for site, group in group_by_site(samples).items()]


class NewClientPartitioner(Settings):
    """Half of each site is a lab with labels; a new client has labels for `images` of the rest."""

    kind: Literal["newcomers"] = "newcomers"
    images: Annotated[int, Field(ge=0)] | Literal["all"]

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        partitions = []
        for site, group in group_by_site(samples).items():
            group = _shuffle_samples(group, rng)
            half = len(group) // 2
            labelled = half if self.images == "all" else self.images
            if half < max(labelled, 1):
                raise FedcellError(
                    f"{site} has {format_count(len(group), 'training image')}, too few for two labs."
                )
            partitions.append(ClientPartition(f"{site}, peer", group[half:], site, is_scored=False))
            if labelled:
                partitions.append(ClientPartition(f"{site}, newcomer", group[:labelled], site))
        return partitions


class ConsortiumPartitioner(Settings):
    """Each site has `labs` labs with `images` random images each. More labs leave the first unchanged."""

    kind: Literal["consortium"] = "consortium"
    labs: int = Field(ge=1, le=200)
    images: int = Field(ge=1)

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        partitions = []
        for site, group in group_by_site(samples).items():
            if len(group) < self.labs * self.images:
                raise FedcellError(
                    f"{site} has {format_count(len(group), 'training image')}, "
                    f"too few for labs={self.labs} with images={self.images}."
                )
            group = _shuffle_samples(group, rng)
            for index in range(self.labs):
                images = group[index * self.images : (index + 1) * self.images]
                partitions.append(ClientPartition(f"{site}, lab {index + 1}", images, site))
        return partitions


class IidPartitioner(Settings):
    kind: Literal["random"] = "random"
    labs: int = Field(ge=1, le=200)

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        return _split_proportionally(_shuffle_samples(samples, rng), np.ones(self.labs))


class PatientPartitioner(Settings):
    """Equal random partitions of the patients or source images, none of which is divided."""

    kind: Literal["patients"] = "patients"
    labs: int = Field(ge=1, le=200)

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        sources = group_by_source(samples)
        partitions = _split_proportionally(
            _shuffle_samples([group[0] for group in sources.values()], rng), np.ones(self.labs)
        )
        return _create_numbered_partitions(
            [
                [sample for first in partition.samples for sample in sources[first.source]]
                for partition in partitions
            ]
        )


class SizeSkewPartitioner(Settings):
    kind: Literal["size-skew"] = "size-skew"
    labs: int = Field(ge=2, le=200)
    ratio: float = Field(default=10.0, ge=1, le=1000)
    """The sample count of the largest client divided by that of the smallest."""

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        return _split_proportionally(_shuffle_samples(samples, rng), np.geomspace(self.ratio, 1, self.labs))


class LabelSkewPartitioner(Settings):
    kind: Literal["label-skew"] = "label-skew"
    labs: int = Field(ge=2, le=200)
    concentration: float = Field(default=0.5, ge=0.01, le=1000)
    """Of the Dirichlet distribution that partitions each class: the lower, the more the labs differ."""

    def partition_samples(
        self, samples: Sequence[Sample], rng: np.random.Generator, get_class_label: ClassLabelGetter
    ) -> list[ClientPartition]:
        samples = _shuffle_samples(samples, rng)
        client_samples = [
            list(partition.samples)
            for partition in _split_proportionally(samples[: self.labs], np.ones(self.labs))
        ]
        probabilities: dict[str, np.ndarray] = {}
        for sample in samples[self.labs :]:
            name = get_class_label(sample)
            if name not in probabilities:
                probabilities[name] = rng.dirichlet(np.full(self.labs, self.concentration))
            client_samples[rng.choice(self.labs, p=probabilities[name])].append(sample)
        return _create_numbered_partitions(client_samples)


AnyPartitioner = Annotated[
    SitePartitioner
    | NewClientPartitioner
    | ConsortiumPartitioner
    | IidPartitioner
    | PatientPartitioner
    | SizeSkewPartitioner
    | LabelSkewPartitioner,
    Field(discriminator="kind"),
]


def allocate_proportionally(total: int, weights: Sequence[float] | np.ndarray, minimum: int) -> list[int]:
    """Return integers of at least `minimum` that sum to `total`, in proportion to `weights`."""
    excess = np.maximum(total * np.asarray(weights) / np.sum(weights) - minimum, 0) + 1e-9
    edges = np.rint(np.cumsum(excess) / excess.sum() * (total - minimum * len(excess))).astype(int)
    return (minimum + np.diff(edges, prepend=0)).tolist()


def _shuffle_samples(samples: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    return [samples[index] for index in rng.permutation(len(samples))]


def _split_proportionally(samples: list[Sample], weights: np.ndarray) -> list[ClientPartition]:
    if len(samples) < len(weights):
        raise FedcellError(
            f"{format_count(len(samples), 'training image')} cannot be shared among {len(weights)} labs."
        )
    stops = np.cumsum(allocate_proportionally(len(samples), weights, 1))
    return _create_numbered_partitions(
        [samples[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    )


def _create_numbered_partitions(client_samples: Sequence[Sequence[Sample]]) -> list[ClientPartition]:
    digits = len(str(len(client_samples)))
    return [
        ClientPartition(f"lab {number:0{digits}}", samples)
        for number, samples in enumerate(client_samples, 1)
    ]

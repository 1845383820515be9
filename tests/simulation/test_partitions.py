import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.splits import split_by_source
from napari_fedcell.simulation import partitions


def create_samples(sources, sites=1):
    return [
        Sample(str(n), n % 2, "", "", f"site {n % sites}", str(source)) for n, source in enumerate(sources)
    ]


def partition_samples(partition, samples, seed=0):
    return partition.partition_samples(samples, np.random.default_rng(seed), lambda sample: str(sample.data))


@given(st.integers(0, 5000), st.lists(st.integers(1, 500), min_size=1, max_size=30), st.integers(0, 25))
def test_allocation_preserves_the_total_and_the_minimum(surplus, weights, minimum):
    total = minimum * len(weights) + surplus
    parts = partitions.allocate_proportionally(total, weights, minimum)
    assert sum(parts) == total
    assert min(parts) >= minimum
    if minimum == 0:
        assert np.abs(parts - total * np.array(weights) / sum(weights)).max() <= 1 + 1e-6


@given(
    st.sampled_from(
        [partitions.IidPartitioner, partitions.SizeSkewPartitioner, partitions.LabelSkewPartitioner]
    ),
    st.integers(2, 16),
    st.integers(16, 60),
    st.integers(0, 9),
)
def test_every_case_goes_to_one_lab_and_no_lab_is_empty(partitioner_class, client_count, count, seed):
    samples = create_samples(range(count))
    client_partitions = partition_samples(partitioner_class(labs=client_count), samples, seed)
    assert len(client_partitions) == client_count
    assert all(client.samples for client in client_partitions)
    assert sorted(sample.name for client in client_partitions for sample in client.samples) == sorted(
        c.name for c in samples
    )


def test_partitioners_skew_sizes_and_labels():
    samples = create_samples(range(1100))
    assert {
        len(client.samples) for client in partition_samples(partitions.IidPartitioner(labs=8), samples)
    } == {137, 138}
    assert [
        len(client.samples)
        for client in partition_samples(partitions.SizeSkewPartitioner(labs=2, ratio=10), samples)
    ] == [1000, 100]
    skewed, even = (
        np.std(
            [
                np.mean([c.data for c in s.samples])
                for s in partition_samples(partitions.LabelSkewPartitioner(labs=8, concentration=c), samples)
            ]
        )
        for c in (0.1, 1000)
    )
    assert skewed > 0.2 > 0.06 > even


def test_a_newcomer_never_has_its_peers_images_and_the_peer_is_the_same_in_every_arm():
    samples = create_samples(range(22), sites=2)
    by_count = {
        n: partition_samples(partitions.NewClientPartitioner(images=n), samples) for n in (0, 3, "all")
    }
    assert [[len(s.samples) for s in client_partitions] for client_partitions in by_count.values()] == [
        [6, 6],
        [6, 3] * 2,
        [6, 5] * 2,
    ]
    assert by_count[0] == by_count[3][::2] == by_count["all"][::2]
    assert not set(by_count["all"][0].samples) & set(by_count["all"][1].samples)


@given(st.lists(st.integers(0, 8), min_size=1, max_size=40), st.floats(0.05, 0.5))
def test_no_source_straddles_a_split(sources, fraction):
    remaining, held_out = split_by_source(create_samples(sources), fraction)
    assert remaining
    assert len(remaining) + len(held_out) == len(sources)
    assert not {sample.source for sample in remaining} & {sample.source for sample in held_out}
    assert bool(held_out) == (len(set(sources)) > 1)

"""Encoded images on the training device: the real ones, and a ring buffer of synthetic ones."""

import math
import mmap
import multiprocessing
import os
import threading
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
from encoding import LAYER_COUNT, encode_sample
from fields import IMAGE_SIZE
from sites import SITE_WEIGHTS, Sample
from synthesis import Synthesizer
from torch import Tensor

from napari_fedcell.segmentation.cell_sizes import measure_typical_size

CENTRE_COUNT = 32
METADATA_LENGTH = 3 + 2 * CENTRE_COUNT  # height, width, typical cell size, crop centres
_worker_state: tuple[Synthesizer, np.ndarray]


def build_metadata(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """Three quarters of the crop centres lie in cells."""
    indices = rng.integers(labels.size, size=CENTRE_COUNT)
    if labels.any():
        indices[CENTRE_COUNT // 4 :] = rng.choice(np.flatnonzero(labels), CENTRE_COUNT * 3 // 4)
    centres = np.column_stack(np.unravel_index(indices, labels.shape))
    return np.array([*labels.shape, measure_typical_size(labels), *centres.flat], np.float32)


def initialise_worker(synthesizer: Synthesizer, staging: np.ndarray) -> None:
    global _worker_state
    _worker_state = synthesizer, staging
    os.nice(10)


def synthesize_into_staging(seed: int) -> np.ndarray:
    synthesizer, staging = _worker_state
    rng = np.random.default_rng(seed)
    sample = synthesizer.draw_sample(rng)
    staging[seed % len(staging)] = encode_sample(sample)
    return build_metadata(rng, sample.labels)


class ImageBank:
    """Worker processes replace the oldest synthetic images until `close` is called. Needs `fork`."""

    def __init__(self, sites: Mapping[str, Sequence[Sample]], capacity: int, device: str) -> None:
        cv2.setNumThreads(0)
        samples = [sample for site_samples in sites.values() for sample in site_samples]
        layers = [encode_sample(sample).reshape(-1, LAYER_COUNT) for sample in samples]
        worker_count = max(1, len(os.sched_getaffinity(0)) - 1)
        chunk_size = min(32 * worker_count, capacity)
        shared_memory = mmap.mmap(-1, chunk_size * IMAGE_SIZE**2 * LAYER_COUNT * 2)
        self.staging = np.frombuffer(shared_memory, np.float16).reshape(
            chunk_size, IMAGE_SIZE, IMAGE_SIZE, LAYER_COUNT
        )
        context = multiprocessing.get_context("fork")  # before CUDA is initialised
        self.pool = context.Pool(worker_count, initialise_worker, (Synthesizer(sites), self.staging))

        self.real_count = len(samples)
        self.capacity = capacity // chunk_size * chunk_size
        self.synthesized_count = 0
        offsets = np.cumsum([0, *map(len, layers), *[IMAGE_SIZE**2] * self.capacity])
        self.offsets = torch.tensor(offsets[:-1], device=device)
        self.pixels = torch.zeros(offsets[-1], LAYER_COUNT, dtype=torch.float16, device=device)
        self.pixels[: offsets[self.real_count]] = torch.from_numpy(np.concatenate(layers))
        self.ring = self.pixels[offsets[self.real_count] :].view(-1, IMAGE_SIZE, IMAGE_SIZE, LAYER_COUNT)
        rng = np.random.default_rng(0)
        self.metadata = torch.zeros(len(self.offsets), METADATA_LENGTH, device=device)
        self.metadata[: self.real_count] = torch.tensor(
            np.stack([build_metadata(rng, s.labels) for s in samples])
        )
        self.real_weights = torch.tensor(compute_sample_weights(sites), dtype=torch.float32, device=device)

        self.is_closed = threading.Event()
        self.has_images = threading.Event()
        self.thread = threading.Thread(target=self.refill_ring, daemon=True)
        self.thread.start()

    def refill_ring(self) -> None:
        chunk_size = len(self.staging)
        while not self.is_closed.is_set():
            seeds = range(self.synthesized_count, self.synthesized_count + chunk_size)
            metadata = np.stack(self.pool.map(synthesize_into_staging, seeds, 1))
            start = self.synthesized_count % self.capacity
            self.ring.data[start : start + chunk_size] = torch.from_numpy(self.staging)
            self.metadata.data[self.real_count + start :][:chunk_size] = torch.from_numpy(metadata)
            self.synthesized_count += chunk_size
            self.has_images.set()

    def draw_indices(self, count: int, real_fraction: float) -> Tensor:
        self.has_images.wait()
        if not self.thread.is_alive():
            raise RuntimeError("The synthesis thread has stopped; its traceback is above.")
        real = torch.multinomial(self.real_weights, math.ceil(count * real_fraction), replacement=True)
        filled_count = min(self.synthesized_count, self.capacity)
        synthetic = torch.randint(filled_count, (count - len(real),), device=real.device)
        return torch.cat([real, self.real_count + synthetic])

    def close(self) -> None:
        self.is_closed.set()
        self.thread.join()
        self.pool.terminate()


def compute_sample_weights(sites: Mapping[str, Sequence[Sample]]) -> np.ndarray:
    """Within its site's share, a sample's weight grows with the square root of its cell count."""
    weights = []
    for site, samples in sites.items():
        roots = np.sqrt([len(np.unique(sample.labels)) for sample in samples])
        weights.append(SITE_WEIGHTS[site] * roots / roots.sum())
    return np.concatenate(weights)

"""Tiles as examples for the training loop, and a network's class probabilities for tiles."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.devices import create_autocast_context
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.grading.network import GradingSettings, StreamClassifier
from napari_fedcell.tasks.grading.stains import normalise_stain
from napari_fedcell.training.settings import TrainSettings

TILES_PER_BATCH = {"cpu": 2}  # larger batches exceed the CPU cache
TILE_CACHE_BYTES = 10**9  # of tiles in standard colours
COLOUR_JITTER_FRACTION = 0.15  # of brightness, contrast and saturation
HUE_JITTER_RADIANS = math.radians(11)
_TO_GREY = np.tile((0.299, 0.587, 0.114), (3, 1))


@dataclass(frozen=True, eq=False)
class TissueTile:
    pixels: np.ndarray
    magnification: str = ""


def preprocess_tile(pixels: np.ndarray, settings: GradingSettings) -> np.ndarray:
    """A tile at the largest stream's size and in the standard colours."""
    size = max(settings.stream_sizes)
    method = cv2.INTER_AREA if size < len(pixels) else cv2.INTER_LINEAR
    return cv2.resize(normalise_stain(pixels, settings.stain), (size, size), interpolation=method)


def apply_colour_jitter(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random brightness, contrast, saturation and hue, which together are one affine map of the colours."""
    brightness, contrast, saturation = rng.uniform(1 - COLOUR_JITTER_FRACTION, 1 + COLOUR_JITTER_FRACTION, 3)
    hue = Rotation.from_rotvec(
        np.full(3, rng.uniform(-HUE_JITTER_RADIANS, HUE_JITTER_RADIANS) / math.sqrt(3))
    ).as_matrix()
    colours = contrast * hue @ (saturation * np.eye(3) + (1 - saturation) * _TO_GREY)
    shift = (1 - contrast) * _TO_GREY @ cv2.mean(pixels)[:3]
    return cv2.transform(pixels, brightness * np.column_stack([colours, shift]))


def _convert_to_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def create_input_batch(
    tiles: Sequence[np.ndarray], settings: GradingSettings, device: torch.device
) -> Tensor:
    inputs = torch.stack([_convert_to_tensor(preprocess_tile(tile, settings)) for tile in tiles])
    return inputs.to(device, memory_format=torch.channels_last)


class GradingObjective:
    """Classes are sampled uniformly. An example is a jittered MixUp of two tiles."""

    def __init__(self, tiles: Sequence[TissueTile], grades: Sequence[int], settings: GradingSettings) -> None:
        self._tiles = tiles
        self._settings = settings
        self._indices_by_class = {
            grade: np.flatnonzero(np.equal(grades, grade)) for grade in sorted(set(grades))
        }
        cache_size = TILE_CACHE_BYTES // (3 * max(settings.stream_sizes) ** 2)
        self._get_preprocessed_tile = lru_cache(cache_size)(
            lambda index: preprocess_tile(tiles[index].pixels, settings)
        )

    @property
    def sample_count(self) -> int:
        return len(self._tiles)

    def create_network(self, model: Model) -> nn.Module:
        return StreamClassifier(self._settings)

    def count_examples_per_epoch(self, settings: TrainSettings) -> int:
        return self.sample_count

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        mix_fraction = self._sample_mix_fraction(rng)
        first_pixels, first_target = self._sample_tile(rng)
        second_pixels, second_target = self._sample_tile(rng)
        mixed = apply_colour_jitter(
            cv2.addWeighted(first_pixels, mix_fraction, second_pixels, 1 - mix_fraction, 0), rng
        )
        return _convert_to_tensor(mixed).to(device), second_target.lerp(first_target, mix_fraction).to(device)

    def _sample_mix_fraction(self, rng: np.random.Generator) -> float:
        alpha = self._settings.mixup
        return rng.beta(alpha, alpha) if alpha else 1.0

    def _sample_index(self, rng: np.random.Generator) -> tuple[int, Tensor]:
        """Return a tile's index and its one-hot target."""
        grade = int(rng.choice(list(self._indices_by_class)))
        return rng.choice(self._indices_by_class[grade]), torch.eye(len(self._settings.classes))[grade]

    def _sample_tile(self, rng: np.random.Generator) -> tuple[np.ndarray, Tensor]:
        index, target = self._sample_index(rng)
        pixels = self._get_preprocessed_tile(index)
        for flip in (cv2.transpose, partial(cv2.flip, flipCode=0), partial(cv2.flip, flipCode=1)):
            pixels = flip(pixels) if rng.random() < 0.5 else pixels
        return pixels, target

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets)

    def compute_label_fit(self) -> None:
        return None


def classify_tiles(
    network: nn.Module, settings: GradingSettings, tiles: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """Each tile's probabilities. `tiles` is consumed lazily."""
    device = next(network.parameters()).device
    remaining = iter(tiles)
    while batch := list(islice(remaining, TILES_PER_BATCH.get(device.type, 32))):
        inputs = create_input_batch(batch, settings, device)
        with torch.inference_mode(), create_autocast_context(device):
            probabilities = network(inputs).float().softmax(1)
        yield from probabilities.numpy(force=True)

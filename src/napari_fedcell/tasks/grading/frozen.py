"""Training and scoring the head of a `FrozenClassifier`, with each tile encoded only once."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.devices import create_autocast_context
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.grading.network import FrozenClassifier, GradingSettings
from napari_fedcell.tasks.grading.objective import GradingObjective, TissueTile, create_input_batch
from napari_fedcell.training.settings import TrainSettings

_FEATURE_CACHE: WeakKeyDictionary[TissueTile, dict[tuple[Any, ...], Tensor]] = WeakKeyDictionary()
"""Shared by the rounds, labs and folds of a process. An entry is freed with its tile."""


class CachedClassifier(FrozenClassifier):
    """Maps the outputs of `get_features` to logits. The caller loads the weights of `model`."""

    def __init__(self, settings: GradingSettings, model: Model) -> None:
        super().__init__(settings)
        self._settings = settings
        weights = {name: array for name, array in model.weights.items() if name.startswith("encoder.")}
        self._cache_key = Model(model.info, weights).digest, settings.encoder, self.sizes, settings.stain

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features.flatten(1))

    def get_features(self, tile: TissueTile) -> Tensor:
        """Return (features, 1, 1). Tiles are encoded singly, so that no result depends on their order."""
        device = next(self.parameters()).device
        entries = _FEATURE_CACHE.setdefault(tile, {})
        if (key := (*self._cache_key, device)) not in entries:
            inputs = create_input_batch([tile.pixels], self._settings, device)
            with torch.no_grad(), create_autocast_context(device):
                entries[key] = self.encode_tiles(inputs).float().view(-1, 1, 1)
        return entries[key]

    def classify_tiles(self, tiles: Iterable[TissueTile]) -> Iterator[np.ndarray]:
        """Yield each tile's class probabilities."""
        for tile in tiles:
            yield self(self.get_features(tile)[None]).softmax(1)[0].numpy(force=True)


class FeatureObjective(GradingObjective):
    """An example is a MixUp of two tiles' features, without flips or colour jitter."""

    def create_network(self, model: Model) -> nn.Module:
        self._network = CachedClassifier(self._settings, model)
        return self._network

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        if settings.batch_size < 2:
            raise FedcellError("With frozen=true, batch_size must be at least 2 to standardise the features.")
        mix_fraction = self._sample_mix_fraction(rng)
        first_index, first_target = self._sample_index(rng)
        second_index, second_target = self._sample_index(rng)
        first = self._network.get_features(self._tiles[first_index])
        second = self._network.get_features(self._tiles[second_index])
        return second.lerp(first, mix_fraction), second_target.lerp(first_target, mix_fraction).to(device)

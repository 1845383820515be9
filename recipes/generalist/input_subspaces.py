"""Find the principal directions of each layer's inputs, along which a federation damps its updates.

They are computed for the shipped `generalist`, on the open-licence sites and on the replayed images.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from bank import build_metadata
from crops import augment_intensity, sample_crops
from encoding import LAYER_COUNT, encode_sample
from safetensors.torch import save_file
from sites import SITE_WEIGHTS, Sample, read_split
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.network import build_network
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.anchoring import SUBSPACES_PATH
from napari_fedcell.tasks.cells.replay import TILE_SIZE, sample_replay_crop

REAL_CROP_COUNT = 192
SYNTHETIC_CROP_COUNT = 96
MAX_RANK = 64
POSITIONS_PER_BATCH = 1000


def draw_real_crop(rng: np.random.Generator, sample: Sample) -> Tensor:
    pixels = torch.from_numpy(encode_sample(sample).reshape(-1, LAYER_COUNT))
    metadata = torch.tensor(build_metadata(rng, sample.labels))[None]
    images, is_on_image, _ = sample_crops(pixels, torch.zeros(1, dtype=torch.long), metadata, TILE_SIZE)
    return augment_intensity(images, is_on_image)[0]


def draw_crops(data_directory: Path) -> Tensor:
    rng = np.random.default_rng(0)
    crops = [sample_replay_crop(TILE_SIZE, rng) for _ in range(SYNTHETIC_CROP_COUNT)]
    for site, weight in SITE_WEIGHTS.items():
        samples = read_split(data_directory, site, "train")
        crop_count = round(REAL_CROP_COUNT * weight / sum(SITE_WEIGHTS.values()))
        crops += [
            draw_real_crop(rng, samples[index]) for index in rng.integers(len(samples), size=crop_count)
        ]
    return torch.stack(crops)


def accumulate_moments(
    moments: dict[str, Tensor], name: str, layer: nn.Module, inputs: tuple[Tensor]
) -> None:
    (features,) = inputs
    if isinstance(layer, nn.Conv2d):
        features = functional.unfold(
            features, layer.kernel_size, padding=layer.padding, stride=layer.stride
        ).mT
    rows = features.flatten(0, -2)
    rows = rows[torch.randperm(len(rows))[:POSITIONS_PER_BATCH]]
    moments[name] = moments.get(name, 0) + rows.T @ rows


def compute_scaled_basis(moments: Tensor) -> Tensor:
    """An update is damped twice, so it shrinks in inverse proportion to a direction's second moment."""
    eigenvalues, eigenvectors = (item.flip(-1) for item in torch.linalg.eigh(moments))
    rank = min(MAX_RANK, len(moments) // 4)
    kept_fractions = (2 * eigenvalues[rank] / (eigenvalues[:rank] + eigenvalues[rank])).sqrt()
    return (eigenvectors[:, :rank] * (1 - kept_fractions).sqrt()).half().contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--output-path", type=Path, default=SUBSPACES_PATH)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = load_model("generalist")
    network = build_network(model).eval().requires_grad_(False)
    moments: dict[str, Tensor] = {}
    for layer_name, layer in network.named_modules():
        name = f"{layer_name}.weight"
        is_trained = model.info.get_architecture().get_learning_rate_factor(name) > 0
        if is_trained and isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_pre_hook(partial(accumulate_moments, moments, name))
    for batch in draw_crops(arguments.data_directory).split(8):
        network(batch)
    subspaces = {name: compute_scaled_basis(matrix) for name, matrix in moments.items()}
    save_file(subspaces, arguments.output_path, {"model": model.digest})


if __name__ == "__main__":
    main()

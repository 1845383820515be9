"""From scans to patches for the training loop, and from a network's patches back to the scan's grid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.devices import create_autocast_context
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.lesions.networks import LesionSettings
from napari_fedcell.tasks.lesions.scans import Scan
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback

MIN_SLICES = 32
PATCHES_PER_SCAN = {2: 24, 3: 4}  # in an epoch, by the network's dimensions
LESION_PATCH_FRACTION = 0.5  # of patches are centred near a lesion
MAX_ROTATION_RADIANS = math.radians(20)
LESION_CONTRAST_RANGE = (0.4, 1.2)  # factors of its difference from median tissue
VOXELS_PER_BATCH = 200_000


@dataclass(frozen=True, eq=False)
class LabelledScan:
    scan: Scan
    mask: np.ndarray


def compute_resampled_shape(scan: Scan, settings: LesionSettings) -> tuple[int, ...]:
    """Slices are never upsampled. For a 3D network, thin slices are merged down to `MIN_SLICES`."""
    shape = scan.voxels.shape
    slice_count, *plane = np.rint(scan.spacing * shape / settings.voxel_size).clip(1).astype(int).tolist()
    if len(settings.patch) == 2:
        return shape[0], *plane
    return min(shape[0], max(slice_count, MIN_SLICES)), *plane


def resample_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    """The same field of view on another grid, first within the slices and then across them."""

    def resize_planes(planes: Tensor, size: Sequence[int]) -> Tensor:
        if planes.shape[1:] == tuple(size):
            return planes
        is_downsampling = planes[0].numel() > math.prod(size)
        return functional.interpolate(
            planes[:, None], tuple(size), mode="bilinear", antialias=is_downsampling
        )[:, 0]

    planes = resize_planes(volume, shape[1:]).flatten(1)
    return resize_planes(planes[None], (shape[0], planes.shape[1])).view(*shape)


def preprocess_scan(scan: Scan, settings: LesionSettings) -> Tensor:
    """The scan at the network's scale, where air is 0 and median tissue is 1."""
    volume = resample_volume(
        torch.from_numpy(scan.voxels.astype(np.float32)), compute_resampled_shape(scan, settings)
    )
    low, high = np.percentile(volume, (2, 99))
    volume = volume - low
    tissue = volume[volume > 0.1 * (high - low)]
    return (volume / tissue.median()).clamp(0, 10) if len(tissue) else torch.zeros_like(volume)


class LesionObjective:
    def __init__(
        self, scans: Sequence[LabelledScan], settings: LesionSettings, progress: ProgressCallback
    ) -> None:
        self._settings = settings
        self._loss = DiceCELoss(sigmoid=True, batch=True)
        self._layers: list[Tensor] = []
        self._lesion_indices: list[np.ndarray] = []
        for index, labelled_scan in enumerate(scans):
            progress(Progress(index, len(scans), "Preparing the scans"))
            volume = preprocess_scan(labelled_scan.scan, settings)
            lesion_fraction = resample_volume(torch.from_numpy(labelled_scan.mask).float(), volume.shape)
            self._layers.append(torch.stack([volume, lesion_fraction]).half())
            self._lesion_indices.append(
                np.flatnonzero(lesion_fraction.numpy() > lesion_fraction.max().item() / 4)
            )

    @property
    def sample_count(self) -> int:
        return len(self._layers)

    def create_network(self, model: Model) -> nn.Module:
        return self._settings.build_network()

    def count_examples_per_epoch(self, settings: TrainSettings) -> int:
        return self.sample_count * PATCHES_PER_SCAN[len(self._settings.patch)]

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """A patch that is rotated, scaled and mirrored within its slices, with random gamma, gain and
        lesion contrast.

        It resamples once, in 2D. MONAI's equivalent transforms are several times slower.
        """
        layers = self._layers[index]
        window = np.array(self._settings.patch_shape_3d)
        shape = np.array(layers.shape[1:])
        centre = self._sample_centre(index, rng)
        first_slice = int(np.clip(centre[0] - window[0] / 2 + 0.5, 0, max(shape[0] - window[0], 0)))
        slab = layers[:, first_slice : first_slice + window[0]].to(device).float()
        angle = rng.uniform(-MAX_ROTATION_RADIANS, MAX_ROTATION_RADIANS)
        mirror = rng.choice((-1, 1), 2)
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        axes = rotation * mirror * window[1:] * rng.uniform(0.8, 1.25)
        affine = np.column_stack([axes[:, ::-1], 2 * centre[1:] - shape[1:]]) / shape[1:, None]
        grid = functional.affine_grid(slab.new_tensor(affine[None, ::-1].copy()), [1, 1, *window[1:]], False)
        patch = functional.grid_sample(slab.flatten(0, 1)[None], grid, align_corners=False)
        patch = functional.pad(patch.view(2, -1, *window[1:]), (0, 0, 0, 0, 0, window[0] - slab.shape[1]))
        image, lesion_fraction = patch.view(2, 1, *self._settings.patch)
        image = image.pow(rng.uniform(0.75, 1.33)) * rng.uniform(0.85, 1.15)
        contrast_change = rng.uniform(*LESION_CONTRAST_RANGE) - 1
        return image + lesion_fraction * contrast_change * (image - 1), lesion_fraction  # median tissue is 1

    def _sample_centre(self, index: int, rng: np.random.Generator) -> np.ndarray:
        shape = np.array(self._layers[index].shape[1:])
        window = np.array(self._settings.patch_shape_3d)
        lesion_indices = self._lesion_indices[index]
        if len(lesion_indices) and rng.random() < LESION_PATCH_FRACTION:
            centre = (
                np.unravel_index(rng.choice(lesion_indices), shape) + rng.uniform(-0.4, 0.4, 3) * window + 0.5
            )
        else:
            centre = rng.uniform(0, shape)
        max_offset = np.maximum(shape - window, 0) / 2 + window / 8
        return centre.clip(shape / 2 - max_offset, shape / 2 + max_offset)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss(outputs, targets)

    def compute_label_fit(self) -> None:
        return None


def segment_lesions(
    network: nn.Module, settings: LesionSettings, scan: Scan, on_batch: Callable[[], None] = lambda: None
) -> np.ndarray:
    """An axial mask with the scan's shape. `on_batch` is called for every batch of patches."""
    device = next(network.parameters()).device
    settings = settings.model_copy(
        update={"patch": settings.get_inference_patch(compute_resampled_shape(scan, settings))}
    )

    def predict_patches(patches: Tensor) -> Tensor:
        on_batch()
        with create_autocast_context(device):
            return network(patches.reshape(-1, 1, *settings.patch)).float().reshape(patches.shape)

    batch_size = max(1, VOXELS_PER_BATCH // math.prod(settings.patch))
    with torch.inference_mode():
        volume = preprocess_scan(scan, settings)[None, None]
        logits = sliding_window_inference(
            volume, settings.patch_shape_3d, batch_size, predict_patches, 0.5, "gaussian", sw_device=device
        )
        assert isinstance(logits, Tensor)
        return resample_volume(logits[0, 0].sigmoid(), scan.voxels.shape).numpy() > 0.5

"""Time lesions and grading beside plain MONAI and timm loops, in processor seconds.

    python benchmarks/research.py SCANS TILES

SCANS holds NAME_img.nii.gz beside NAME_masks.nii.gz, and TILES a directory of images for each class. Both
loops have the same sizes of network, patch and batch. The plain loops use the libraries' own data sets and
transforms, without worker processes.
"""

import math
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
from monai import data, losses, transforms
from monai.networks import blocks, nets
from sites import print_header, print_row
from torchvision import datasets
from torchvision.transforms import v2

from napari_fedcell.tasks.lesions.networks import StuNet
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import ignore_progress

KEYS = ("image", "label")
ENCODER = "resnet18.a1_in1k"
SIZES = (320, 224)
STEPS = 3


def time_call(function):
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def print_comparison(name, plain_seconds, fedcell_seconds):
    print_row(name, plain_seconds, fedcell_seconds, f"{plain_seconds / fedcell_seconds:.2f}x")


def compare_steps(name, network, batches, loss, trainer):
    optimiser = torch.optim.AdamW(network.parameters())

    def run_step():
        inputs, targets = next(batches)
        optimiser.zero_grad()
        loss(network(inputs), targets).backward()
        optimiser.step()

    pairs = [(time_call(run_step)[1], time_call(lambda: trainer.run_steps(1))[1]) for _ in range(1 + STEPS)][
        1:
    ]
    print_comparison(f"{name}: a step", *map(median, zip(*pairs, strict=True)))


def repeat_batches(loader):
    while True:
        yield from loader


def create_plain_stu_net(width, patch):
    network = StuNet(width, patch)
    for block in network.modules():
        if isinstance(block, blocks.UnetResBlock):
            for name, norm in list(block.named_children()):
                if name.startswith("norm"):
                    setattr(block, name, torch.nn.InstanceNorm3d(norm.num_channels, affine=True))
    return network


def benchmark_lesions(directory, task_name, patch, batch):
    task = load_task(task_name)
    options = {"patch": patch}
    is_3d = len(patch) == 3
    model = task.create_model(options, 0)
    window = (1, *patch)[-3:]
    files = [
        {"image": path, "label": path.with_name(path.name.replace("_img", "_masks"))}
        for path in sorted(directory.rglob("*_img.nii.gz"))
    ]
    load = transforms.LoadImaged(KEYS, ensure_channel_first=True)
    loaded, plain_seconds = time_call(lambda: list(map(load, files)))
    samples, fedcell_seconds = time_call(lambda: task.load_samples(directory, {}, ignore_progress))
    print_comparison(f"{task_name}: loading", plain_seconds, fedcell_seconds)
    prepare = transforms.Compose(
        [
            transforms.Orientationd(KEYS, "SAR", labels=None),
            transforms.Spacingd(KEYS, (2 if is_3d else -1, 2, 2), mode=("bilinear", "nearest")),
            transforms.NormalizeIntensityd("image", nonzero=True),
            transforms.SpatialPadd(KEYS, window),
            transforms.FgBgToIndicesd("label"),
        ]
    )
    prepared, plain_seconds = time_call(lambda: list(map(prepare, loaded)))
    objective, fedcell_seconds = time_call(lambda: task.create_objective(samples, model, ignore_progress))
    print_comparison(f"{task_name}: preparing", plain_seconds, fedcell_seconds)
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    augment = transforms.Compose(
        [
            transforms.RandCropByPosNegLabeld(KEYS, "label", window, **indices),
            transforms.RandAffined(KEYS, prob=1, rotate_range=(0.35,), scale_range=(0, 0.2, 0.2)),
            transforms.RandFlipd(KEYS, 0.5, 2),
            transforms.RandAdjustContrastd("image", 1, (0.75, 1.33)),
        ]
    )
    repeated = list(islice(cycle(prepared), 4 * batch))
    loader = data.DataLoader(data.Dataset(repeated, augment), batch_size=batch, shuffle=True)
    batches = ([sample[key].as_tensor().squeeze(2) for key in KEYS] for sample in repeat_batches(loader))
    widths = (16, 32, 64, 128, 256, 16)
    network = (
        create_plain_stu_net(16, patch) if is_3d else nets.BasicUNet(2, 1, 1, widths, "relu", "batch", False)
    )
    trainer = Trainer(
        objective, model, TrainSettings(batch_size=batch, freeze_statistics=False, device="cpu")
    )
    compare_steps(task_name, network, batches, losses.DiceCELoss(sigmoid=True, batch=True), trainer)


class TwoStreams(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.streams = torch.nn.ModuleList(timm.create_model(ENCODER, num_classes=0) for _ in SIZES)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(1024, 256), torch.nn.ReLU(), torch.nn.Linear(256, classes)
        )

    def forward(self, tiles):
        views = (v2.functional.resize(tiles, [size]) for size in SIZES)
        return self.head(
            torch.cat([stream(view) for stream, view in zip(self.streams, views, strict=True)], 1)
        )


def benchmark_grading(directory):
    task = load_task("grading")
    augment = v2.Compose(
        [
            v2.Resize(SIZES[0]),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.15, 0.15, 0.15, 0.03),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    dataset = datasets.ImageFolder(directory, augment)
    _, plain_seconds = time_call(lambda: [dataset.loader(path) for path, _ in dataset.samples])
    samples, loading = time_call(lambda: task.load_samples(directory, {}, ignore_progress))
    print_comparison("grading: loading once, and our checks", plain_seconds, loading)
    model = task.create_model({"encoder": ENCODER, "sizes": SIZES}, 0, samples)
    objective = task.create_objective(samples, model, ignore_progress)
    trainer = Trainer(objective, model, settings := TrainSettings(freeze_statistics=False, device="cpu"))
    mix = v2.MixUp(alpha=0.2, num_classes=len(dataset.classes))
    batches = (mix(*batch) for batch in repeat_batches(torch.utils.data.DataLoader(dataset, 8, shuffle=True)))
    rng = np.random.default_rng(0)
    _, plain_seconds = time_call(lambda: all(next(batches) for _ in range(math.ceil(len(samples) / 8))))
    _, fedcell_seconds = time_call(
        lambda: all(objective.sample_example(0, settings, rng, trainer.device) for _ in samples)
    )
    print_comparison("grading: preparing the first epoch", plain_seconds, fedcell_seconds)
    print_comparison(
        "grading: both, as the plain loop loads in each epoch", plain_seconds, loading + fedcell_seconds
    )
    compare_steps("grading", TwoStreams(len(dataset.classes)), batches, objective.compute_loss, trainer)


def main():
    scans, tiles = map(Path, sys.argv[1:])
    print_header("Work", "Plain, s", "Ours, s", "Speed")
    benchmark_lesions(scans, "lesions", (32, 64, 64), 4)
    benchmark_lesions(scans, "lesions-2d", (112, 112), 8)
    benchmark_grading(tiles)


if __name__ == "__main__":
    main()

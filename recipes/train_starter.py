"""Train the starter model on open-licence data, with the package's own training loop.

    python recipes/train_starter.py DATA_DIR START_MODEL OUT_FILE

DATA_DIR holds cells/SITE/train and cells_extra/SITE. docs/results/starter.md describes them and the start.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import variation
from numpy.random import Generator

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings

SITES = {"nuclei_fluorescence": 60, "nuclei_histology": 60, "nuclei_brightfield": 40, "cells_phase": 90}
"""The open-licence sites, and how many images of each a stage samples."""
WHOLE_CELL_SITE = "cells_phase"
SYNTHETIC_COUNT = 110
COLONY_COUNT = 40
BLANK_COUNT = 4
STEPS_PER_STAGE = 500


@dataclass(frozen=True)
class Stage:
    """`span` is its part of a learning-rate schedule, and `diameter` the network's cell size."""

    span: tuple[float, float]
    rate: float
    diameter: float
    is_frozen: bool
    plain_ratio: float
    """Unvaried real images for each varied one. With any, a stage also has colonies and bare noise."""
    start_fraction: float = 0.0
    """How far the weights first move back towards those of the start."""


# In the first pass a crop holds more cells. The second freezes the statistics, as users do: a network that
# leans on those of its batch does worse without them. The last two win back accuracy on real images.
STAGES = [
    *(
        Stage((i / 14, (i + 1) / 14), 1e-3, 24, is_frozen=i >= 12, plain_ratio=0.5 * (i >= 8))
        for i in range(13)
    ),
    *(Stage((i / 4, (i + 1) / 4), 4e-4, 28, is_frozen=True, plain_ratio=0.5) for i in range(4)),
    Stage((0, 0.5), 2.5e-4, 30, is_frozen=True, plain_ratio=2.5, start_fraction=0.3),
    Stage((0.5, 1), 2.5e-4, 30, is_frozen=True, plain_ratio=2.5),
    *(Stage((i / 8, (i + 1) / 8), 4e-4, 30, is_frozen=True, plain_ratio=2.5) for i in range(8)),
]


class MultiScaleObjective(CellObjective):
    """Some crops are far off the network's cell size, so that a wrong diameter shows the right one."""

    def sample_scale(self, rng: Generator) -> float:
        ranges = [(0.33, 0.7), (0.7, 1.35), (1.35, 2.1)]
        return rng.uniform(*ranges[rng.choice(3, p=(0.18, 0.72, 0.1))])


def load_sites(data: Path) -> dict[str, list[LabelledImage]]:
    sites = {}
    for site in SITES:
        directories = [data / "cells" / site / "train", data / "cells_extra" / site]
        images = [
            image
            for directory in directories
            if directory.is_dir()
            for image in load_labelled_images(directory)
        ]
        sites[site] = [image for image in images if image.diameter]
    return sites


def augment_image(rng: Generator, source: LabelledImage, has_whole_cells: bool) -> LabelledImage:
    """The real image: half of the time as it is, otherwise crowded, inverted or degraded."""
    image = normalise_intensity(source.plane)[0]
    labels = source.relabel_sequentially()
    size = source.diameter
    if rng.random() < 0.5:
        if rng.random() < 0.3:
            image, labels = variation.paste_cells(rng, image, labels, rng.integers(20, 200))
        image = variation.degrade_image(rng, 1 - image if rng.random() < 0.3 else image, size)
    planes = [image]
    if has_whole_cells and rng.random() < 0.35:
        planes.append(variation.degrade_image(rng, variation.render_nuclei(rng, labels, size), size / 2))
    elif rng.random() < 0.12:
        planes.append(variation.degrade_image(rng, variation.sample_cell_values(rng, labels, 0.4, 1), size))
    elif rng.random() < 0.05:
        planes.append(variation.generate_texture(rng, labels.shape, rng.uniform(0.3, 10)))
    return LabelledImage(source.name, np.stack(planes), labels)


def synthesise_image(rng: Generator, sites: dict[str, list[LabelledImage]]) -> LabelledImage:
    """Real outlines, crowded and perhaps stretched, under another kind of contrast."""
    render, site, stretch = [
        (variation.render_membrane_stain, "nuclei_fluorescence", rng.uniform(1, 1.3)),
        (variation.render_membrane_stain, "nuclei_histology", 1),
        (variation.render_phase_objects, "nuclei_fluorescence", rng.uniform(1.5, 5)),
        (variation.render_phase_objects, "nuclei_fluorescence", rng.uniform(1, 3)),
        (variation.render_defocused, WHOLE_CELL_SITE, 1),
        (variation.render_defocused, WHOLE_CELL_SITE, 1),
        (variation.render_defocused, "nuclei_fluorescence", rng.uniform(1, 2)),
        (variation.render_cytoplasm_stain, WHOLE_CELL_SITE, rng.uniform(1, 1.5)),
    ][rng.integers(8)]
    source = sites[site][rng.integers(len(sites[site]))]
    size = rng.uniform(24, 36)
    scale = size / source.diameter
    image, labels = variation.resize_pair(
        normalise_intensity(source.plane)[0],
        source.relabel_sequentially(),
        scale * stretch**0.5,
        scale / stretch**0.5,
    )
    image, labels = variation.paste_cells(rng, image, labels, int(10 ** rng.uniform(1.3, 3.5)))
    planes = [render(rng, image, labels, size / stretch**0.4)]
    if render is not variation.render_phase_objects and rng.random() < (
        0.6 if render is variation.render_defocused else 0.3
    ):
        planes.append(variation.render_nuclei(rng, labels, size))
        if rng.random() < 0.3:  # both stains in one grey image
            planes = [planes[0] + rng.uniform(0.2, 1.2) * planes[1]]
    return LabelledImage(
        source.name, np.stack([variation.degrade_image(rng, plane, size) for plane in planes]), labels
    )


def sample_stage_images(rng: Generator, sites: dict[str, list[LabelledImage]]) -> list[LabelledImage]:
    real = [
        augment_image(rng, sites[site][index], site == WHOLE_CELL_SITE)
        for site, count in SITES.items()
        for index in rng.integers(len(sites[site]), size=count)
    ]
    return real + [synthesise_image(rng, sites) for _ in range(SYNTHETIC_COUNT)]


def sample_extra_images(
    rng: Generator, sites: dict[str, list[LabelledImage]], fraction: float
) -> list[LabelledImage]:
    """More real images as they are, drawn colonies of rods, and bare noise."""
    images = [
        sites[site][index]
        for site, count in SITES.items()
        for index in rng.integers(len(sites[site]), size=int(count * fraction))
    ]
    for size in rng.uniform(24, 32, COLONY_COUNT):
        labels = variation.generate_colony(rng, size)
        image = variation.degrade_image(
            rng, variation.render_packed_phase_objects(rng, labels, size), size / 2
        )
        images.append(LabelledImage("colony", image[None], labels))
    for grain in rng.uniform(0.2, 1, BLANK_COUNT):
        noise = variation.generate_texture(rng, (256, 256), grain)
        images.append(LabelledImage("blank", noise[None], np.zeros(noise.shape, np.int32)))
    return images


def enable_nuclear_channel(model: Model) -> Model:
    """A muted channel has a scale of 0 behind a closed rectifier, where no gradient would ever reach it."""
    weights = {name: array.copy() for name, array in model.weights.items()}
    norm = "downsample.down.res_down_0.conv.conv_0.0"
    if weights[f"{norm}.weight"][1] == 0:
        weights[f"{norm}.weight"][1] = 0.1
        weights[f"{norm}.bias"][1] = 0.05
    return Model(model.info, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "start", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--resume", type=int, default=0, help="the stages that OUT_FILE has had already")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.resume)
    sites = load_sites(arguments.data)
    start = read_model(arguments.start)
    weights = (read_model(arguments.out) if arguments.resume else enable_nuclear_channel(start)).weights
    trainer = None
    for number, stage in enumerate(STAGES[arguments.resume :], arguments.resume + 1):
        info = start.info.model_copy(update={"name": "starter", "diameter": stage.diameter})
        model = Model(info, weights)
        objective = MultiScaleObjective(
            sample_stage_images(rng, sites)
            + (sample_extra_images(rng, sites, stage.plain_ratio) if stage.plain_ratio else []),
            model,
        )
        settings = TrainSettings(
            batch_size=6,
            crop_size=112,
            learning_rate=stage.rate,
            freeze_statistics=stage.is_frozen,
            threads=arguments.threads,
        )
        trainer = trainer or Trainer(objective, model, settings)
        trainer.objective = objective
        trainer.settings = settings
        if fraction := stage.start_fraction:
            trainer.set_weights(
                {
                    name: (1 - fraction) * current + fraction * start.weights[name]
                    for name, current in trainer.get_weights().items()
                }
            )
        loss = trainer.run_steps(STEPS_PER_STAGE, span=stage.span)
        description = f"{number * STEPS_PER_STAGE:,} steps on open-licence images (BBBC038, Usiigaci)"
        step = LineageStep(kind="trained", description=description, parent=start.digest)
        model.derive_model(trainer.get_weights(), step).write_file(arguments.out)
        print(f"stage {number}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()

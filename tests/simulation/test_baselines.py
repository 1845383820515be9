import numpy as np
import pytest
import torch

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import ignore_progress


@pytest.mark.slow
@pytest.mark.parametrize("task_name", ["cells-unet", "cells-stardist"])
@pytest.mark.extended
def test_a_baseline_learns_to_segment_bright_cells(task_name, sites):
    task = load_task(task_name)
    train, test = (
        task.load_samples(sites / "=1+1 $x^$" / part, {}, ignore_progress) for part in ("train", "test")
    )
    model = task.create_model({"width": 8}, 0)
    settings = TrainSettings(crop_size=64, batch_size=2, freeze_statistics=False, learning_rate=5e-3)
    trainer = Trainer(task.create_objective(train, model, ignore_progress), model, settings)
    trainer.run_steps(60)
    trained = type(model)(model.info, trainer.get_weights())
    assert (
        min(result.scores["dice"] for result in task.evaluate_samples(trained, test, "cpu", ignore_progress))
        > 0.6
    )
    with pytest.raises(FedcellError, match="not a Cellpose model"):
        Segmenter(trained)


@pytest.mark.slow
def test_stardist_targets_decode_to_the_original_labels():
    from napari_fedcell.tasks.cells.baselines.stardist import StarDistObjective, compute_stardist_targets

    labels = generate_cells(0, shape=(96, 160), diameter=24)[1]
    maps = compute_stardist_targets(labels)
    maps[0] = torch.from_numpy(maps[0]).logit(1e-4)
    assert (
        compute_metrics(labels, StarDistObjective.decode_labels(maps.astype(np.float32), labels.shape))[
            "ap75"
        ]
        > 0.8
    )

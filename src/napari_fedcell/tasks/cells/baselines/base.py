"""What the baseline networks share with Cellpose, so that only network, loss and mask building differ.

They get its crops, and like it they see every image rescaled to one cell size.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.architectures.base import INPUT_CHANNELS
from napari_fedcell.models.devices import select_device
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.models.network import load_weights
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.tasks.base import NetworkOptions, SampleEvaluation
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.tasks.cells.scoring import get_ground_truth_diameter, restrict_to_reviewed_region
from napari_fedcell.tasks.cells.task import CellSample, CellTask, evaluate_prediction, parse_network_width
from napari_fedcell.utils.progress import Progress, ProgressCallback

INPUT_SIZE_MULTIPLE = 32
PADDING_PIXELS = 8


class BaselineObjective(CellObjective, ABC):
    architecture: str

    @staticmethod
    @abstractmethod
    def build_network(width: int) -> nn.Module: ...

    @staticmethod
    @abstractmethod
    def decode_labels(output: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Labels of `shape` from the network's output (C, Y, X), which is at the network's scale."""

    @classmethod
    def check_model(cls, model: Model) -> None:
        if model.info.architecture != cls.architecture:
            raise FedcellError(
                f"'{model.info.name}' is no {cls.architecture} network. Set the model to 'new'."
            )

    @classmethod
    def create_network(cls, model: Model) -> nn.Module:
        cls.check_model(model)
        network = cls.build_network(model.info.widths[0])
        load_weights(network, model.weights)
        return network

    def compute_label_fit(self) -> None:
        return None


class BaselineTask(CellTask):
    def __init__(self, objective_type: type[BaselineObjective]) -> None:
        self._objective_type = objective_type

    def create_model_info(self, options: NetworkOptions, samples: Sequence[CellSample]) -> ModelInfo:
        return ModelInfo(
            name="untrained",
            architecture=self._objective_type.architecture,
            widths=(parse_network_width(options),),
        )

    def build_network(self, info: ModelInfo) -> nn.Module:
        return self._objective_type.build_network(info.widths[0])

    def create_objective(
        self, samples: Sequence[CellSample], model: Model, progress: ProgressCallback
    ) -> BaselineObjective:
        return self._objective_type([sample.data for sample in samples], model, progress)

    def evaluate_samples(
        self, model: Model, samples: Sequence[CellSample], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        torch_device = select_device(device)
        network = self._objective_type.create_network(model).to(torch_device).eval()
        for index, image in enumerate(sample.data for sample in samples):
            progress(Progress(index, len(samples), "Scoring the model"))
            scale = model.info.diameter / get_ground_truth_diameter(image, model)
            planes = np.stack(
                [cv2.resize(plane, None, fx=scale, fy=scale) for plane in normalise_intensity(image.plane)]
            )
            height, width = planes.shape[1:]
            bottom, right = (
                PADDING_PIXELS + -(size + 2 * PADDING_PIXELS) % INPUT_SIZE_MULTIPLE
                for size in (height, width)
            )
            padding = (PADDING_PIXELS, right, PADDING_PIXELS, bottom, 0, INPUT_CHANNELS - len(planes))
            with torch.inference_mode():
                output = network(functional.pad(torch.from_numpy(planes), padding)[None].to(torch_device))
            unpadded = output[0, :, PADDING_PIXELS:-bottom, PADDING_PIXELS:-right].numpy(force=True)
            yield evaluate_prediction(
                image,
                *restrict_to_reviewed_region(
                    image, self._objective_type.decode_labels(unpadded, image.labels.shape)
                ),
            )

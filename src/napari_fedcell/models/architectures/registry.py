"""The cell segmentation architectures, by the name that a model file states."""

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.architectures.base import Architecture
from napari_fedcell.models.architectures.cellpose_sam import CellposeSam
from napari_fedcell.models.architectures.cellpose_unet.architecture import CellposeUNet
from napari_fedcell.models.architectures.convnext_unet.architecture import ConvNextArchitecture

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture
    for architecture in (ConvNextArchitecture(), CellposeUNet(), CellposeSam())
}


def get_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise FedcellError(
            f"The model is a {name} network, not a Cellpose model. "
            "Models for lesions and grades are applied with 'fedcell predict'."
        )
    return ARCHITECTURES[name]

"""Cellpose 3's published U-Nets: their names, their terms, and where their files come from."""

import os
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.models.architectures.cellpose_unet.architecture import CellposeUNet
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.model import Model
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.storage import get_data_directory

CELLPOSE_MODELS_URL = "https://www.cellpose.org/models"
CELLPOSE_LICENCE_TEXT = (
    "Cellpose's authors put the weights under BSD-3-Clause, and state that their models were trained on "
    "CC-BY-NC (non-commercial) data. Whether that term carries over to your use is yours to judge."
)


@dataclass(frozen=True)
class PublishedModel:
    name: str
    file_name: str
    description: str
    diameter: float | None = None
    """For a file that is too old to state the cell size that it works at."""

    @property
    def origin(self) -> str:
        return f"Cellpose 3: {self.description}"

    @property
    def url(self) -> str:
        """FEDCELL_MODEL_HOST names a mirror to use in place of Cellpose's host."""
        return f"{(os.environ.get('FEDCELL_MODEL_HOST') or CELLPOSE_MODELS_URL).rstrip('/')}/{self.file_name}"

    @property
    def cellpose_cache_path(self) -> Path:
        """Where Cellpose itself keeps this model."""
        directory = os.environ.get("CELLPOSE_LOCAL_MODELS_PATH") or Path.home() / ".cellpose" / "models"
        return Path(directory) / self.file_name

    def read_checkpoint(self, path: Path) -> Model:
        """Read a file that should be this model. Cellpose gives no hashes, so check what it holds."""
        model = read_model(path)
        if model.info.architecture != CellposeUNet.name:
            raise InvalidContentError(f"{path} is a Cellpose-SAM model, so it is not '{self.name}'.")
        changes = {"name": self.name, "diameter": self.diameter or model.info.diameter}
        return Model(model.info.model_copy(update=changes), model.weights)


PUBLISHED_MODELS = {
    model.name: model
    for model in (
        PublishedModel("cyto3", "cyto3", "cells of most kinds"),
        PublishedModel("nuclei", "nucleitorch_0", "nuclei", diameter=17.0),
        PublishedModel("cyto2", "cyto2torch_0", "cells, second generation"),
        PublishedModel("cyto", "cytotorch_0", "cells, first generation"),
        PublishedModel("cyto2_cp3", "cyto2_cp3", "cells of the cyto2 data set"),
        PublishedModel("tissuenet_cp3", "tissuenet_cp3", "fluorescent tissue"),
        PublishedModel("livecell_cp3", "livecell_cp3", "cultured cells in phase contrast"),
        PublishedModel("yeast_PhC_cp3", "yeast_PhC_cp3", "yeast in phase contrast"),
        PublishedModel("yeast_BF_cp3", "yeast_BF_cp3", "yeast in bright field"),
        PublishedModel("bact_phase_cp3", "bact_phase_cp3", "bacteria in phase contrast"),
        PublishedModel("bact_fluor_cp3", "bact_fluor_cp3", "fluorescent bacteria"),
        PublishedModel("deepbacs_cp3", "deepbacs_cp3", "bacteria of the DeepBacs data set"),
    )
}


def fetch_published_model(published: PublishedModel, progress: ProgressCallback) -> Model:
    """Read the model from Cellpose's cache directory if it is there, and download it otherwise."""
    from napari_fedcell.io.download import download_file

    if published.cellpose_cache_path.is_file():
        try:
            return published.read_checkpoint(published.cellpose_cache_path)
        except InvalidContentError:
            pass  # Cellpose keeps whatever its host sent, a broken file too.
    target = get_data_directory() / "downloads" / published.file_name
    try:
        download_file(published.url, target, published.read_checkpoint, progress)
        model = published.read_checkpoint(target)
    except FedcellError as error:
        if isinstance(error, InvalidContentError):
            target.unlink(missing_ok=True)
        raise FedcellError(
            f"Cannot get the model '{published.name}': {error} To supply it by hand, copy the file "
            f"'{published.file_name}' from a computer that has it to {published.cellpose_cache_path.parent}, "
            f"or run: fedcell models get {published.name} --file FILE"
        ) from error
    target.unlink(missing_ok=True)
    return model

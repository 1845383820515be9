"""BioImage.IO packages: ONNX weights for other programs, and the model file as an attachment."""

import shutil
import tempfile
import textwrap
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.models.card import format_model_card
from napari_fedcell.models.model import Model
from napari_fedcell.utils.extras import import_extra
from napari_fedcell.utils.storage import write_atomically

ATTACHMENT_NAME = "napari-fedcell.safetensors"
ONNX_OPSET = 17
TEST_TILE_SIZE = 64
OUTPUT_CHANNEL_NAMES = ("flow_y", "flow_x", "cell_logit", "boundary_logit", "log_relative_size")
NORMALISATION_STEP = {
    "id": "scale_range",
    "kwargs": {"axes": ["y", "x"], "min_percentile": 1.0, "max_percentile": 99.0},
}


def read_packaged_model(path: Path, max_bytes: int) -> Model | None:
    """The model in a package that `write_package` wrote, or None for a file that is no package."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
            if ATTACHMENT_NAME in names:
                with archive.open(ATTACHMENT_NAME) as file:
                    return Model.from_bytes(file.read(max_bytes), path)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InvalidContentError(f"{path} is not a model: it is damaged ({error}).") from error
    if names & {"rdf.yaml", "bioimageio.yaml"}:
        raise InvalidContentError(f"{path} is a BioImage.IO package that napari-fedcell did not write.")
    return None


def write_package(model: Model, path: Path) -> None:
    """Write a package whose test input is generated, so that it holds no pixels of the lab."""
    if not (model.info.is_for_cells and model.info.get_architecture().has_openvino_graph):
        raise FedcellError(
            f"The architecture '{model.info.architecture}' of '{model.info.name}' has no BioImage.IO export. "
            "Export it to a .safetensors file instead."
        )
    spec = import_extra("bioimageio.spec", "bioimageio", "A BioImage.IO package")
    import_extra("onnx", "bioimageio", "A BioImage.IO package")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _write_network(model, directory)
        model.write_file(directory / ATTACHMENT_NAME)
        card = textwrap.indent(format_model_card(model), "    ")  # a code block is never rendered as markup
        (directory / "README.md").write_text(f"# Lineage and Validation\n\n{card}\n", encoding="utf-8")
        with spec.ValidationContext(root=directory, log_warnings=False):
            fields = _create_description(model, spec.ModelDescr.implemented_format_version)
            description = spec.ModelDescr.model_validate(fields)
            package_path = spec.save_bioimageio_package(description, output_path=directory / "package.zip")
        with write_atomically(path) as temporary_path:
            shutil.copyfile(package_path, temporary_path)


def _write_network(model: Model, directory: Path) -> None:
    """Write `weights.onnx`, and the test tensors that PyTorch computes."""
    import torch

    architecture = model.info.get_architecture()
    network = architecture.load_network(model).eval()
    image = architecture.create_calibration_tiles(TEST_TILE_SIZE)[3:4]  # one with a nuclear channel
    low, high = np.percentile(image, (1, 99), axis=(2, 3), keepdims=True)
    tile = torch.from_numpy((image - low) / (high - low + 1e-6)).float()
    dynamic_axes = {0: "batch", 2: "y", 3: "x"}
    np.save(directory / "test_input.npy", image)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        np.save(directory / "test_output.npy", network(tile).numpy())
        torch.onnx.export(
            network,
            (tile,),
            directory / "weights.onnx",
            input_names=["image"],
            output_names=["flows"],
            dynamic_axes={"image": dynamic_axes, "flows": dynamic_axes},
            opset_version=ONNX_OPSET,
            dynamo=False,  # the other exporter stores stack traces, with this computer's paths
        )


def _create_description(model: Model, format_version: str) -> dict[str, Any]:
    architecture = model.info.get_architecture()
    input_size = {"min": TEST_TILE_SIZE // 2, "step": architecture.size_multiple}
    input_axes = [
        {"type": "batch"},
        {"type": "channel", "channel_names": ["cell", "nucleus"]},
        *({"type": "space", "id": axis, "size": input_size, "concatenable": False} for axis in "yx"),
    ]
    output_axes = [
        {"type": "batch"},
        {"type": "channel", "channel_names": list(OUTPUT_CHANNEL_NAMES[: architecture.output_channel_count])},
        *({"type": "space", "id": axis, "size": {"tensor_id": "image", "axis_id": axis}} for axis in "yx"),
    ]
    return {
        "type": "model",
        "format_version": format_version,
        # The format restricts the characters of a name; the card and the attachment have the user's own.
        "name": f"napari-fedcell {model.digest[:12]}",
        "description": f"Predicts Cellpose's flows for cells rescaled to {model.info.diameter:.0f} px.",
        "documentation": {"source": "README.md"},
        "attachments": [{"source": ATTACHMENT_NAME}],
        "inputs": [
            {
                "id": "image",
                "axes": input_axes,
                "test_tensor": {"source": "test_input.npy"},
                "preprocessing": [NORMALISATION_STEP],
            }
        ],
        "outputs": [{"id": "flows", "axes": output_axes, "test_tensor": {"source": "test_output.npy"}}],
        "weights": {"onnx": {"source": "weights.onnx", "opset_version": ONNX_OPSET}},
    }

"""Reading any model file, and writing checkpoints that Cellpose 3 loads."""

import hashlib
import shutil
import subprocess
import sys
import warnings
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.models.architectures.cellpose_sam import CellposeSam
from napari_fedcell.models.architectures.cellpose_unet.layout import (
    STANDARD_WIDTHS,
    UNetLayout,
    pad_to_standard_widths,
    zero_untrained_nucleus_channel,
)
from napari_fedcell.models.bioimageio_package import read_packaged_model
from napari_fedcell.models.model import LineageStep, Model, ModelInfo, Weights
from napari_fedcell.models.training_record import save_fingerprints
from napari_fedcell.utils.cache import get_or_compute
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.storage import is_writable, write_atomically

INVALID_CONTENT_STATUS = 65  # EX_DATAERR
MAX_MODEL_BYTES = 4 * 2**30  # Cellpose-SAM has 1.2 GB
MAX_CACHED_BYTES = 2**26


def read_model(path: Path, *, cache: bool = False) -> Model:
    """Read a napari-fedcell model or package, or a Cellpose 3 or Cellpose-SAM checkpoint, by its content."""
    try:
        if (size := path.stat().st_size) > MAX_MODEL_BYTES:
            raise FedcellError(f"{path} is larger than {MAX_MODEL_BYTES // 2**30} GB, so it is not a model.")
        if is_model_file(path):
            model = Model.from_bytes(path.read_bytes(), path)
            save_fingerprints(model.info)  # a 0.1.0 file has them, and no copy that is written will
            return model
        if packaged_model := read_packaged_model(path, MAX_MODEL_BYTES):
            return packaged_model
        if not cache or size > MAX_CACHED_BYTES:
            return _convert_checkpoint(path)
        # Converting needs PyTorch, whose import takes longer than segmenting a small image.
        key = path.name, hashlib.sha256(path.read_bytes()).digest()
        return Model.from_bytes(
            get_or_compute("checkpoints", key, lambda: _convert_checkpoint(path).to_bytes()), path
        )
    except OSError as error:
        raise FedcellError(f"Cannot read the model {path}: {error.strerror or error}.") from error


def check_model_output(path: Path) -> None:
    """Reject an output path that is not writable, or that holds a file that is not a model."""
    if path.is_dir():
        raise FedcellError(f"{path} is a directory. Name a file for the model, such as model.safetensors.")
    if path.exists() and path.stat().st_size:
        try:
            read_model(path)
        except FedcellError:
            raise FedcellError(f"{path} exists and is not a model. Name another file.") from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FedcellError(f"Cannot write {path}: {error.strerror}.") from error
    if not is_writable(path.parent):
        raise FedcellError(f"Cannot write {path}: its directory is read-only.")


def back_up_existing_model(path: Path, new_model: Model) -> None:
    """Copy a different model at `path` to the first unused NAME-previous."""
    if path.exists() and path.stat().st_size and read_model(path).digest != new_model.digest:
        stem = find_unused_name(f"{path.stem}-previous", lambda stem: path.with_stem(stem).exists())
        shutil.copy(path, path.with_stem(stem))


def is_model_file(path: Path) -> bool:
    """Whether a file begins as safetensors does: an 8-byte length, then JSON."""
    with path.open("rb") as file:
        return file.read(9)[5:] == b"\0\0\0{"


def _convert_checkpoint(path: Path) -> Model:
    """On Windows, PyTorch's DLLs may not load after Qt's (pytorch#166628), so a child without Qt is used."""
    if sys.platform != "win32" or "qtpy" not in sys.modules or "torch" in sys.modules:
        with suppress(ImportError, OSError):
            return _import_cellpose(path)
    result = subprocess.run(
        [sys.executable, "-P", "-X", "utf8", "-m", __name__, path],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if result.returncode == INVALID_CONTENT_STATUS:
        raise InvalidContentError(cause)
    if result.returncode:
        raise FedcellError(f"PyTorch could not convert {path} (exit status {result.returncode}): {cause}")
    return Model.from_bytes(result.stdout, path)


def _verify_archive(path: Path) -> bool:
    """Whether the file is a checkpoint in zip format, whose checksums PyTorch does not verify itself."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    format_errors = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
    with suppress(*format_errors), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    raise InvalidContentError(f"{path} is not a model: it is damaged, and does not match its checksums.")


def _read_tensors(path: Path) -> Weights:
    is_intact_checkpoint = _verify_archive(path)
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
        return {
            name.removeprefix("module."): value.detach().float().numpy()
            for name, value in sorted(state.items())
            if value.is_floating_point()
        }
    except (ImportError, OSError):
        raise
    except Exception as error:  # torch.load raises a dozen kinds on foreign files
        # PyTorch reports a failed allocation as RuntimeError.
        if isinstance(error, MemoryError) or (is_intact_checkpoint and isinstance(error, RuntimeError)):
            raise FedcellError(f"PyTorch could not load {path}: {error!r}") from error
        raise InvalidContentError(
            f"{path} is not a model: it is damaged, or holds something other than a network's weights."
        ) from error


def _import_cellpose(path: Path) -> Model:
    weights = _read_tensors(path)
    diameters = {
        key: float(weights.pop(key).item()) for key in ("diam_mean", "diam_labels") if key in weights
    }
    # The published nuclear models are older than the diameter entries, and work at 17 px.
    diameter = diameters.get("diam_mean", 17.0 if path.name.startswith("nuclei") else 30.0)
    label_diameter = diameters.get("diam_labels", 0)  # Cellpose starts it at the network's own size
    info = ModelInfo(
        name=path.stem,
        diameter=diameter,
        trained_diameter=label_diameter if 0 < label_diameter != diameter else None,
        lineage=(LineageStep(kind="imported", description="Cellpose checkpoint"),),
    )
    if "W2" in weights:
        return Model(info.model_copy(update={"architecture": CellposeSam.name}), weights).validate_weights(
            path
        )
    biases = (f"{block.projection.conv}.bias" for block in UNetLayout(STANDARD_WIDTHS).encoder_blocks)
    info.widths = tuple(len(weights[name]) for name in biases if name in weights)
    return Model(info, zero_untrained_nucleus_channel(Model(info, weights).validate_weights(path).weights))


def is_cellpose3_compatible(info: ModelInfo) -> bool:
    return info.is_for_cells and info.get_architecture().is_cellpose3_compatible(info)


def write_cellpose3_checkpoint(model: Model, path: Path) -> None:
    """Write a checkpoint for Cellpose 3, padding a narrower U-Net to the standard width."""
    import torch

    if not is_cellpose3_compatible(model.info):
        raise FedcellError(
            f"Cellpose 3 loads only its own U-Net, up to the standard width, and '{model.info.name}' is "
            "another network. Export it to a .safetensors file instead."
        )
    padded_model = Model(
        model.info.model_copy(update={"widths": STANDARD_WIDTHS}), pad_to_standard_widths(model.weights)
    )
    state = model.info.get_architecture().load_network(padded_model).state_dict()
    state["diam_mean"] = torch.tensor([model.info.diameter])
    state["diam_labels"] = torch.tensor([model.info.trained_diameter or model.info.diameter])
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(state, file)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_import_cellpose(Path(sys.argv[1])).to_bytes())
    except InvalidContentError as invalid:
        print(invalid, file=sys.stderr)
        sys.exit(INVALID_CONTENT_STATUS)

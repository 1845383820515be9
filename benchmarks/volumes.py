"""Accuracy, speed and memory of segmenting volumes, as docs/results/volumes.md reports them.

    python benchmarks/volumes.py accuracy VOLUME_DIR [--model NAME]
    python benchmarks/volumes.py peer CHECKPOINT.pt VOLUME_DIR/NAME_img.tif...
    python benchmarks/volumes.py memory

Each NAME_img.tif is beside its NAME_masks.tif. Set OMP_NUM_THREADS=1 to compare CPU seconds.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peer
import tifffile
import typer
from large_image import run_command

from napari_fedcell.image.image import Image
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.readers import read_image
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.settings import SegmentSettings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from drawn_volumes import draw_membranes, draw_nuclei, write_stack

LARGE_SHAPE = (200, 1024, 1024)
TILE_SHAPE = (50, 200, 200)

app = typer.Typer(help=__doc__)


def read_volume(path: Path) -> tuple[Image, np.ndarray]:
    return read_image(path), read_masks(path.with_name(path.name.replace("_img", "_masks")))


def format_score(truth: np.ndarray, labels: np.ndarray, seconds: float) -> str:
    counts = f"{len(np.unique(labels[labels > 0]))} cells for {len(np.unique(truth[truth > 0]))}"
    return f"AP50 {compute_metrics(truth, labels)['ap50']:.3f}, {counts}, {seconds:.1f} CPU s"


def print_score(image: Image, truth: np.ndarray, model: str, **settings: object) -> None:
    loaded_model = load_model(model)
    start_time = time.process_time()
    result = segment_image(image, loaded_model, SegmentSettings(device="cpu", **settings))
    score = format_score(truth, result.labels, time.process_time() - start_time)
    print(f"{image.name}, {settings or 'no options'}: {score}, {result.volume_methods}, {result.diameter} px")


def warm_up(model: str) -> None:
    """Compile the network and the kernels, as Cellpose's side does before it is timed."""
    image = Image.from_array(draw_nuclei()[0], "ZYX", pixel_size={"Z": 2, "Y": 1, "X": 1})
    segment_image(image, load_model(model), SegmentSettings(device="cpu", diameter=20))


@app.command("accuracy")
def measure_accuracy(directory: Path, model: str = "generalist") -> None:
    """AP50 in 3D with no options, and with stitching."""
    warm_up(model)
    volumes = [read_volume(path) for path in sorted(directory.glob("*_img.tif"))]
    for image, truth in volumes:
        print_score(image, truth, model)
        print_score(image, truth, model, volume="stitch")


@app.command("peer")
def compare_with_cellpose(checkpoint: Path, paths: list[Path]) -> None:
    """Both programs with one checkpoint and the true diameter, on the files and on two drawn volumes."""
    warm_up(str(checkpoint))
    volumes = []
    for draw_volume in (draw_nuclei, draw_membranes):
        pixels, truth = draw_volume(1, (32, 80, 80), 26, 2.0)
        pixel_size = {"Z": 2, "Y": 1, "X": 1}
        volumes.append(
            (Image.from_array(pixels, "ZYX", name=draw_volume.__name__, pixel_size=pixel_size), truth)
        )
    for image, truth in [*volumes, *map(read_volume, paths)]:
        anisotropy = image.pixel_size["Z"] / image.pixel_size["X"]
        cell_volumes = np.unique(truth[truth > 0], return_counts=True)[1] * anisotropy
        diameter = round(float(np.median(np.cbrt(6 / np.pi * cell_volumes))), 1)
        print_score(image, truth, str(checkpoint), diameter=diameter)
        result = peer.run_in_peer(
            peer.segment_volume, checkpoint, np.asarray(image.data), diameter, anisotropy
        )
        print(f"{image.name}, Cellpose 3: {format_score(truth, *result)}", flush=True)


@app.command("memory")
def measure_memory(model: str = "starter", diameter: float = 48) -> None:
    """The peak memory of `fedcell segment` on a 16-bit volume that repeats one tile of drawn nuclei."""
    pixels, labels = draw_nuclei(0, TILE_SHAPE, diameter)
    repeats = np.floor_divide(LARGE_SHAPE, TILE_SHAPE)
    volume = np.tile(pixels.astype(np.uint16) * 257, repeats)
    volume = np.pad(volume, [(0, length) for length in np.subtract(LARGE_SHAPE, volume.shape)], "edge")
    with tempfile.TemporaryDirectory() as directory:
        write_stack(Path(directory, "large.tif"), volume)
        del volume
        options = ["--out", f"{directory}/out", "--model", model, "--diameter", str(diameter)]
        seconds, gigabytes = run_command(["segment", f"{directory}/large.tif", *options])
        count = tifffile.imread(f"{directory}/out/large_masks.tif").max()
    print(f"{count} cells for {labels.max() * repeats.prod()}, {gigabytes:.2f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    app()

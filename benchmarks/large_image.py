"""Time and peak memory of `fedcell segment` on a large image, or on many small ones.

    python benchmarks/large_image.py 2000 4000 20000
    python benchmarks/large_image.py 256 --files 50 --files 500

The image repeats one field of generated cells, so the true count is known, seams included.
"""

import csv
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import tifffile
import typer

from napari_fedcell import segment
from napari_fedcell.io.generated import generate_cells

FIELD_SIZE = 1000
TILE_SIZE = 512


def write_image(path: Path, size: int, diameter: float, seed: int) -> int:
    """Write a tiled 16-bit TIFF without holding it in memory, and return how many cells it shows."""
    field = min(size, FIELD_SIZE)
    pixels, labels = generate_cells(seed, shape=(field, field), diameter=diameter)
    tile = min(TILE_SIZE, 16 * (size // 16))
    spans = [np.arange(start, start + tile) % field for start in range(0, size, tile)]
    tiles = (pixels[np.ix_(rows, columns)].astype(np.uint16) * 257 for rows in spans for columns in spans)
    tifffile.imwrite(path, tiles, shape=(size, size), dtype=np.uint16, tile=(tile, tile), bigtiff=True)
    parts = [min(field, size - start) for start in range(0, size, field)]
    counts = {
        shape: len(np.unique(labels[: shape[0], : shape[1]])) - 1
        for shape in itertools.product(set(parts), repeat=2)
    }
    return sum(counts[shape] for shape in itertools.product(parts, repeat=2))


def run_command(arguments: list[str]) -> tuple[float, float]:
    """The seconds that `fedcell` takes, and its highest resident memory in GB, sampled every 10 ms."""
    start = time.perf_counter()
    peak = 0
    process = psutil.Popen([sys.executable, "-m", "napari_fedcell", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"fedcell failed with status {process.returncode}")
    return time.perf_counter() - start, peak / 1e9


def main(
    sizes: Annotated[list[int], typer.Argument(help="Side lengths in pixels.")],
    files: Annotated[list[int] | None, typer.Option(help="How many images of each size.")] = None,
    diameter: Annotated[float, typer.Option(help="Of the generated cells; the command estimates it.")] = 30,
    model: str = "starter",
    api: Annotated[bool, typer.Option(help="Also time the API's segment on the files, warm.")] = False,
) -> None:
    print("| Side (px) | Files | Time (s) | s a megapixel | GB | Cells found / true | Rerun (s) | API (s) |")
    print("|---" * 8 + "|")
    segment(generate_cells(0, shape=(512, 512))[0], model)
    for size, count in itertools.product(sizes, files or [1]):
        with tempfile.TemporaryDirectory() as directory:
            output_directory = Path(directory, "out")
            true_count = sum(
                write_image(Path(directory, f"{seed}.tif"), size, diameter, seed) for seed in range(count)
            )
            command = ["segment", directory, "--out", str(output_directory), "--model", model]
            seconds, peak = run_command(command)
            with (output_directory / "summary.csv").open() as summary:
                predicted_count = sum(int(row["cells"]) for row in csv.DictReader(summary))
            rerun, rerun_peak = run_command(command)
            start = time.perf_counter()
            for path in Path(directory).glob("*.tif") if api else ():
                segment(path, model)
            through_api = f"{time.perf_counter() - start:.1f}" if api else ""
        print(
            f"| {size:,} | {count} | {seconds:.1f} | {seconds / (count * size**2 / 1e6):.2f} "
            f"| {max(peak, rerun_peak):.2f} | {predicted_count:,} / {true_count:,} "
            f"| {rerun:.1f} | {through_api} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)

"""Time `fedcell measure` and `fedcell evaluate` on many cells, many files and one huge mask.

Run `python benchmarks/measuring.py` on Linux or macOS. It prints a Markdown table.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = {
    "5,000 cells in one mask": ("confluent", 5_000),
    "50,000 cells in one mask": ("confluent", 50_000),
    "50 masks of 256 × 256": ("files", 50),
    "500 masks of 256 × 256": ("files", 500),
    "40,000 cells in 20,000 × 20,000": ("huge", 20_000),
    "50,000 cells, each split four ways": ("ties", 50_000),
}


def create_confluent_labels(count):
    """Cells of about 144 pixels that fill the image."""
    import numpy as np
    from scipy.ndimage import distance_transform_edt

    seeds = np.zeros((round(12 * count**0.5),) * 2, np.int32)
    seeds.flat[np.random.default_rng(0).choice(seeds.size, count, replace=False)] = np.arange(1, count + 1)
    return seeds[tuple(distance_transform_edt(seeds == 0, return_distances=False, return_indices=True))]


def create_grid_labels(rows, columns, pitch, cell_size):
    """Square cells of `cell_size` pixels, one in each `pitch` × `pitch` block."""
    import numpy as np

    cell = np.pad(np.ones((cell_size, cell_size), np.uint16), (0, pitch - cell_size))
    return np.kron(np.arange(1, rows * columns + 1, dtype=np.uint16).reshape(rows, columns), cell)


def write_case(directory, kind, size):
    import numpy as np

    from napari_fedcell.io.masks import write_masks

    truth = {
        "confluent": lambda: create_confluent_labels(size),
        "files": lambda: create_grid_labels(8, 8, 32, 24),
        "huge": lambda: create_grid_labels(size // 100, size // 100, 100, 44),
        "ties": lambda: create_grid_labels(size // 250, 250, 12, 12),
    }[kind]()
    predicted = np.roll(truth, (6, 6) if kind == "ties" else (2, 0), axis=(0, 1))
    if kind == "ties":
        predicted[np.random.default_rng(0).random(truth.shape) < 0.01] = 0
    for index in range(size if kind == "files" else 1):
        write_masks(directory / "truth" / f"{index}_masks.tif", truth)
        write_masks(directory / "predicted" / f"{index}_masks.tif", predicted)


def measure_command(*arguments):
    command = subprocess.Popen(
        [sys.executable, "-m", "napari_fedcell", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit(f"fedcell {arguments[0]} failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {megabytes:.0f} MB"


def main():
    print("| Input | `measure` | `evaluate` |\n|---|---|---|")
    for title, (kind, size) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            # A command's peak memory starts from its parent's, so the masks are made in another process.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_case, (directory, kind, size))
            measuring = measure_command("measure", directory / "truth", "--out", directory)
            evaluating = measure_command("evaluate", directory / "truth", directory / "predicted")
            print(f"| {title} | {measuring} | {evaluating} |")


if __name__ == "__main__":
    main()

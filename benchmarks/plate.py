"""Measure, compare and plot a 384-well plate, and time the columns against scikit-image.

Run `python benchmarks/plate.py` on Linux or macOS. Each well has 4 fields of 640 × 640 pixels, with two
16-bit channels, a mask of 196 bent cells and a mask of their nuclei. To save disk space the files are hard
links to 16 distinct fields, so they are read from the page cache. It exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_SECONDS = 60
MAX_MEGABYTES = 2000
MAX_TIME_RATIO = 0.2
FIELD_SIZE = 640
GRID_SIZE = 14
DISTINCT_FIELD_COUNT = 16
CONDITIONS = ("DMSO", "drug_a", "drug_b", "drug_c")
SUFFIXES = (".tif", "_masks.tif", "_nuclei.tif")
# scikit-image has no midline, so only napari-fedcell's time includes `length` and `width`.
REGION_PROPERTIES = (
    *("label", "area", "centroid", "axis_major_length", "axis_minor_length", "orientation"),
    *("perimeter", "solidity", "feret_diameter_max", "intensity_mean"),
)


def create_field(seed):
    """A (C, Y, X) image with its cell labels and nuclear labels."""
    import numpy as np

    rng = np.random.default_rng(seed)
    cells, nuclei = np.zeros((2, FIELD_SIZE, FIELD_SIZE), np.uint16)
    pitch = FIELD_SIZE // GRID_SIZE
    y, x = np.mgrid[:pitch, :pitch] - pitch / 2
    for label, (row, column) in enumerate(np.ndindex(GRID_SIZE, GRID_SIZE), start=1):
        points = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
        across = points.imag - rng.uniform(0, 0.02) * points.real**2
        window = np.s_[row * pitch : (row + 1) * pitch, column * pitch : (column + 1) * pitch]
        cells[window] = label * (np.hypot(points.real / rng.uniform(16, 21), across / rng.uniform(7, 12)) < 1)
        nuclei[window] = label * (np.hypot(points.real / 7, points.imag / 5) < 1)
    signal = np.stack([100 + 300 * (cells > 0) + 300 * (nuclei > 0), 100 + 900 * (nuclei > 0)])
    return rng.poisson(signal).astype(np.uint16), cells, nuclei


def write_plate(directory, well_count):
    import numpy as np
    import tifffile

    from napari_fedcell.io.masks import write_masks

    for seed in range(DISTINCT_FIELD_COUNT):
        image, cells, nuclei = create_field(seed)
        metadata = {"axes": "CYX", "Labels": ["GFP", "DAPI"]}
        tifffile.imwrite(directory / f"{seed}.tif", image, imagej=True, metadata=metadata)
        write_masks(directory / f"{seed}_masks.tif", cells, pixel_size={"Y": 0.65, "X": 0.65})
        write_masks(directory / f"{seed}_nuclei.tif", nuclei)
    (directory / "plate").mkdir()
    rng = np.random.default_rng(0)
    rows = ["well,condition,replicate"]
    for index in range(well_count):
        well = f"{chr(ord('A') + index // 24)}{index % 24 + 1:02}"
        rows.append(f"{well},{CONDITIONS[index % 4]},{index // 4 % 3 + 1}")
        for field, seed in enumerate(rng.integers(DISTINCT_FIELD_COUNT, size=4), start=1):
            for suffix in SUFFIXES:
                os.link(directory / f"{seed}{suffix}", directory / "plate" / f"{well}_f{field}{suffix}")
    (directory / "design.csv").write_text("\n".join(rows))


def compare_with_regionprops(field_count):
    """The CPU seconds of `measure_cells` and of `regionprops_table`, after a first call of each."""
    from skimage.measure import regionprops_table

    from napari_fedcell.image.image import Image
    from napari_fedcell.measurement.morphology import measure_cells

    fedcell_seconds = []
    peer_seconds = []
    for seed in range(field_count + 1):
        image, cells, _ = create_field(seed)
        start = time.process_time()
        measure_cells(cells, image=Image.from_array(image, "CYX"))
        middle = time.process_time()
        regionprops_table(cells, image.transpose(1, 2, 0), REGION_PROPERTIES)
        fedcell_seconds.append(middle - start)
        peer_seconds.append(time.process_time() - middle)
    return sum(fedcell_seconds[1:]), sum(peer_seconds[1:])


def run_measure_command(directory):
    """The command's wall seconds, CPU seconds and peak memory in MB."""
    arguments = [
        *("measure", directory / "plate", "--out", directory / "results"),
        *("--pattern", "{well}_f{field}", "--design", directory / "design.csv"),
        *("--compare", "mean_nuclear_cytoplasmic_ratio_GFP"),
    ]
    start = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "napari_fedcell", *arguments])
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit("fedcell measure failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wells", type=int, default=384, help="fewer for a quick run")
    parser.add_argument("--fields", type=int, default=8, help="the fields to compare with scikit-image")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A command's peak memory starts from its parent's, so the arrays are made in another process.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_plate, (Path(scratch), options.wells))
            fedcell_seconds, peer_seconds = pool.apply(compare_with_regionprops, (options.fields,))
        seconds, cpu_seconds, megabytes = run_measure_command(Path(scratch))
    ratio = fedcell_seconds / peer_seconds
    print(f"{options.wells} wells: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU time), {megabytes:.0f} MB")
    print(f"Columns: {fedcell_seconds:.3f} s, regionprops_table: {peer_seconds:.3f} s, ratio {ratio:.3f}")
    sys.exit(int(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES or ratio > MAX_TIME_RATIO))


if __name__ == "__main__":
    main()

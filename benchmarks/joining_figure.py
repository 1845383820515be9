"""Draw the labelled comparisons of several studies as one figure.

python benchmarks/joining_figure.py FIGURE.png RESULTS_DIR...
"""

import argparse
from pathlib import Path

import pandas as pd

from napari_fedcell.reporting.figures import save_figure
from napari_fedcell.simulation.plots import plot_gains

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", type=Path)
    parser.add_argument("directories", type=Path, nargs="+")
    arguments = parser.parse_args()
    comparisons = pd.concat(pd.read_csv(directory / "comparisons.csv") for directory in arguments.directories)
    gains = comparisons.dropna(subset=["label", "difference"]).sort_values("difference", ascending=False)
    save_figure(plot_gains(gains), arguments.figure)

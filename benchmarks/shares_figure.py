"""Draw the gap to central training against the number of clients, from several runs of cells-shares.

python benchmarks/shares_figure.py FIGURE.png TITLE=RESULTS_DIR...

Runs with the same title share a panel, which has a line for each strategy and step count.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from napari_fedcell.reporting.figures import save_figure

TARGET_GAP = -0.01
STRATEGY_TITLES = {"fedavg": "FedAvg", "default": "Default strategy"}


def read_gaps(argument: str) -> pd.DataFrame:
    title, _, directory = argument.partition("=")
    gaps = pd.read_csv(Path(directory, "comparisons.csv")).query("against == 'central' and score == 'pq'")
    names = gaps["model"].str.split(expand=True)
    step_count = pd.read_csv(Path(directory, "costs.csv"))["steps"].max()
    lines = names[0].map(STRATEGY_TITLES) + f", {step_count:,} steps"
    return gaps.assign(title=title, line=lines, client_count=names[1].astype(int)).dropna(subset="difference")


def plot_gaps(gaps: pd.DataFrame) -> Figure:
    panels = gaps.groupby("title", sort=False)
    figure = Figure((4 * len(panels), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    all_axes[0].set_ylabel("PQ minus that of central training")
    for axes, (title, panel) in zip(all_axes, panels, strict=True):
        axes.set_xscale("log", base=2)
        for line, rows in panel.groupby("line", sort=False):
            axes.plot(rows["client_count"], rows["difference"], "o-", label=line)
            axes.fill_between(rows["client_count"], rows["low"], rows["high"], alpha=0.15)
        axes.axhline(TARGET_GAP, color="black", linestyle=":", label="The paper's margin")
        client_counts = panel["client_count"].unique()
        axes.set_xticks(client_counts, client_counts)
        axes.set(title=title, xlabel="Clients")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", type=Path)
    parser.add_argument("runs", nargs="+")
    arguments = parser.parse_args()
    save_figure(plot_gaps(pd.concat(map(read_gaps, arguments.runs))), arguments.figure)

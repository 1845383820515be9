"""Tables of cells with variation between replicates, between images and between cells."""

import numpy as np
import pandas as pd


def simulate_cells(effects, replicates=("1", "2", "3"), *, image_count=3, cell_count=20, seed=0):
    """`effects` maps each condition to its shift in area. `replicates` may be a mapping by condition."""
    generator = np.random.default_rng(seed)
    names = replicates if isinstance(replicates, dict) else dict.fromkeys(effects, replicates)
    offsets = {name: generator.normal(0, 15) for name in sorted(set().union(*names.values()))}
    rows = []
    for condition, effect in effects.items():
        for replicate in names[condition]:
            mean = 200 + effect + offsets[replicate] + generator.normal(0, 6)
            rows += [
                (condition, replicate, f"{condition}_{replicate}_{index}", mean + generator.normal(0, 4))
                for index in range(image_count)
            ]
    images = pd.DataFrame(rows, columns=["condition", "replicate", "image", "area"])
    cells = images.loc[images.index.repeat(cell_count)].reset_index(drop=True)
    return cells.assign(
        area=cells["area"] * generator.lognormal(0, 0.15, len(cells)),
        label=cells.index % cell_count + 1,
        frame=0,
        unit="um",
    )

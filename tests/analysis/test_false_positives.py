"""With no true effect and variation between replicates, at most 5% of comparisons have p < 0.05.

The paired test's rate is exactly 5%, so each bound allows for the simulation's sampling error.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from napari_fedcell.analysis.comparison import compare_conditions

EXPERIMENT_COUNT = 2000
DESIGNS = {
    "shared": ("abc", "abc"),
    "separate": ("abc", "def"),
    "unequal": ("abc", "defgh"),
    "very unequal": ("abcdefgh", "ij"),
    "one missing": ("abcd", "abc"),
    "partly shared": ("abcd", "bcde"),
    "one shared": ("abc", "cde"),
}


def simulate_p_values(control_names, treated_names, replicate="replicate", experiment_count=EXPERIMENT_COUNT):
    """Each independent experiment is a level of a second factor. A replicate has 2 to 6 images."""
    generator = np.random.default_rng(0)
    design = [("control", name) for name in control_names] + [("treated", name) for name in treated_names]
    dishes = pd.DataFrame({"experiment": range(experiment_count)}).merge(
        pd.DataFrame(design, columns=["condition", "replicate"]), how="cross"
    )
    day_indices = dishes.groupby(["experiment", "replicate"]).ngroup()
    dishes["area"] = generator.normal(0, 1, len(dishes))[day_indices] + generator.normal(0, 1, len(dishes))
    images = dishes.loc[dishes.index.repeat(generator.integers(2, 7, len(dishes)))].reset_index(drop=True)
    images = images.assign(image=images.index, area=images["area"] + generator.normal(0, 0.5, len(images)))
    return compare_conditions(images, "area", replicate=replicate, group_by="experiment").tests["p"]


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_false_positive_rate_is_at_most_five_percent(design):
    p_values = simulate_p_values(*DESIGNS[design])
    false_positive_count = (p_values < 0.05).sum()
    print(f"{design}: {false_positive_count / EXPERIMENT_COUNT:.2%}")
    assert p_values.count() == EXPERIMENT_COUNT
    assert false_positive_count <= stats.binom.ppf(0.99, EXPERIMENT_COUNT, 0.05)


def test_counting_images_as_independent_gives_too_many_false_positives():
    rate = (simulate_p_values(*DESIGNS["separate"], replicate="image", experiment_count=500) < 0.05).mean()
    print(f"images as samples: {rate:.2%}")
    assert rate > 0.25

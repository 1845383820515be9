"""From cells to images to replicates: the samples that conditions are compared on."""

import re
from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import pandas as pd

from napari_fedcell.measurement.conditions import get_natural_key

_LEADING_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?", re.IGNORECASE)
_GROUPED_DIGITS = re.compile(r"^[1-9]\d{0,2}(?:[, ]\d{3})+(?!\d)")


class AnalysisUnit(StrEnum):
    REPLICATE = "replicate"
    IMAGE = "image"


def convert_to_text(column: pd.Series) -> pd.Series:
    """A design column as text, with "" for a missing value. A table read from CSV may hold numbers."""
    codes, values = pd.factorize(column)
    texts = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in values]
    return pd.Series(np.array([*texts, ""], object)[codes], column.index, dtype=object)


def get_level_key(level: str) -> tuple[float, tuple[str, str]]:
    """A sort key that puts the dose "0.25" before "0,5", "10" and "1,500"."""
    text = _GROUPED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), level)
    number = _LEADING_NUMBER.match(text.replace(",", "."))
    return float(number[0]) if number else np.inf, get_natural_key(level)


def find_grouping_factors(images: pd.DataFrame, candidates: Sequence[str]) -> list[str]:
    """The `candidates` that subdivide a condition, without labels of replicates (a date) or of images."""
    factors: list[str] = []
    for name in candidates:
        if _is_image_annotation(images, name):
            continue
        groups = ["condition", *factors]
        subdivides_replicate = images.groupby([*groups, "replicate"])[name].nunique().max() > 1
        subdivides_condition = images.groupby(groups)[name].nunique().max() > 1
        is_replicated = images.groupby([*groups, name])["replicate"].nunique().median() >= 2
        if subdivides_replicate or (subdivides_condition and is_replicated):
            factors.append(name)
    return factors


def _is_image_annotation(images: pd.DataFrame, name: str) -> bool:
    """Whether a column differs for every image, or is filled for only some images of a condition."""
    is_partly_filled = (images[name] == "").groupby(images["condition"]).nunique().max() > 1
    return bool(is_partly_filled or images[name].nunique() == images["image"].nunique())


def average_frames(frames: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """A row for each image, with its mean `value` and `weight` and its number of `cells`."""
    groups = frames.assign(weight=frames["weight"].where(frames["value"].notna())).groupby(
        [*keys], sort=False
    )
    return groups.agg(
        value=("value", "mean"), weight=("weight", "mean"), cells=("cells", "sum")
    ).reset_index()


def average_images(images: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """The weighted mean `value` for each combination of `keys`, with its numbers of `images` and `cells`."""
    images = images[images["value"].notna()]
    groups = images.assign(total=images["value"] * images["weight"]).groupby([*keys], sort=False)
    table = groups.agg(images=("value", "count"), cells=("cells", "sum"))
    return table.assign(value=groups["total"].sum() / groups["weight"].sum()).reset_index()

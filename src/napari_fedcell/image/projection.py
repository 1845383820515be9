"""The maximum intensity projection of a Z-stack."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from napari_fedcell.image.image import Image
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray


def project_maximum(image: Image) -> Image:
    """`image` with a Z axis of length 1, computed plane by plane on access. NaN values are ignored."""
    depth = image.get_axis_size("Z")
    if depth == 1:
        return image
    axis = image.axes.index("Z")

    def read_box(box: BoundingSlices) -> np.ndarray:
        planes = (image.data[(*box[:axis], slice(z, z + 1), *box[axis + 1 :])] for z in range(depth))
        return reduce(np.fmax, map(np.asarray, planes))

    shape = [1 if name == "Z" else image.get_axis_size(name) for name in image.axes]
    return replace(
        image,
        data=LazyArray(Path(image.display_name), shape, image.data.dtype, read_box),
        pixel_size={name: size for name, size in image.pixel_size.items() if name != "Z"},
        is_projection=True,
    )

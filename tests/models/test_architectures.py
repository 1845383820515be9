"""An architecture is one file and one registration."""

import runpy
from pathlib import Path

import pytest

from napari_fedcell import evaluate, load_model, segment, train
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.models.architectures.registry import ARCHITECTURES
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.models.network import initialise_model
from napari_fedcell.models.store import add_model

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "small_network.py"


@pytest.mark.slow
def test_the_example_architecture_trains_and_segments(tmp_path, monkeypatch):
    architecture = runpy.run_path(str(EXAMPLE))["SmallNetwork"]()
    monkeypatch.setitem(ARCHITECTURES, architecture.name, architecture)
    info = ModelInfo(name="small", architecture=architecture.name, diameter=12)
    untrained = initialise_model(info, lambda: architecture.build_network(info))
    write_site(tmp_path / "labelled", "fluorescence", count=2, seed=0)

    trained = train(tmp_path / "labelled", model=untrained, epochs=12, crop_size=48, learning_rate=0.01)

    image, expected = generate_cells(9, shape=(192, 192), diameter=24, style="fluorescence")
    assert evaluate(expected, segment(image, untrained, 24))["ap50"] == 0
    assert evaluate(expected, segment(image, load_model(add_model(trained)), 24))["ap50"] > 0.3

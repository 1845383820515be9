import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell import load_model
from napari_fedcell.errors import FedcellError
from napari_fedcell.models import store
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS
from napari_fedcell.models.model import LineageStep
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.models.store import export_model

FIRST, SECOND = (create_unet_model((4, 8, 8, 8), seed) for seed in (1, 2))


def test_the_default_is_the_generalist_until_another_is_chosen():
    assert store.load_model().digest == store.load_model("generalist").digest
    assert store.get_previous_model_name() is None
    store.set_default_model(store.add_model(FIRST, "mine"))
    store.set_default_model("MINE")
    assert store.load_model().digest == FIRST.digest
    assert (store.get_default_model_name(), store.get_previous_model_name()) == ("mine", "generalist")


def test_renaming_keeps_the_weights_the_order_and_the_selection():
    store.set_default_model(store.add_model(FIRST, "first"))
    store.set_default_model(store.add_model(SECOND, "second"))
    store.rename_model("SECOND", "Second")
    store.rename_model("first", "../HeLa")
    assert [model.name for model in store.list_models() if model.is_renamable] == ["../HeLa", "Second"]
    assert (store.get_default_model_name(), store.get_previous_model_name()) == ("Second", "../HeLa")
    assert store.load_model("../HeLa").digest == FIRST.digest
    assert store.load_model("../HeLa").info.name == "../HeLa"
    for name, new_name, expected in (
        ("Second", "../hela", "Another model"),
        ("Second", "cyto3", "Another model"),
        ("Second", " ", "empty"),
        ("starter", "mine", "built-in"),
    ):
        with pytest.raises(FedcellError, match=expected):
            store.rename_model(name, new_name)


def test_no_model_takes_the_name_of_another():
    assert [store.add_model(model, "HeLa") for model in (FIRST, FIRST)] == ["HeLa", "HeLa"]
    assert store.add_model(SECOND, "hela") == "hela-2"
    assert [store.add_model(SECOND, name) for name in ("starter", "cyto3")] == ["starter-2", "cyto3-2"]
    other_channels = replace(FIRST, info=FIRST.info.model_copy(update={"channels": (1,)}))
    assert store.add_model(other_channels, "HeLa") == "HeLa-3"
    assert store.load_model("HeLa").digest == FIRST.digest


@given(st.text(max_size=300) | st.sampled_from(["../x", "CON", "a/b:c*?", ".", "~nobody", "细胞" * 99, "\0"]))
def test_any_text_is_a_name(fedcell_home, name):
    stored = store.add_model(FIRST, name)
    path = store.find_model(stored).path
    assert path.parent == fedcell_home / "models"
    assert path.name.isascii()
    assert len(path.name) < 80
    assert store.load_model(stored).info.name == stored


def test_the_list_gives_origin_and_scores():
    step = LineageStep(kind="trained", description="Trained on 8 images", scores={"ap50": 0.75})
    listed = store.find_model(store.add_model(FIRST.derive_model(SECOND.weights, step), "mine"))
    assert listed.origin.startswith("Trained on 8 images")
    assert listed.scores == {"ap50": 0.75}


@pytest.mark.parametrize("name", ["cyto4", "models/missing.pt", "", "x" * 5000])
def test_what_does_not_exist_is_refused_by_name(name):
    with pytest.raises(FedcellError, match=f"no model and no file called '{name}'"):
        store.load_model(name)


def test_a_lost_default_is_not_replaced_by_a_built_in_model():
    store.set_default_model(store.add_model(FIRST, "mine"))
    store.find_model("mine").path.unlink()
    with pytest.raises(FedcellError, match="mine"):
        store.load_model()


def test_a_name_that_is_also_another_models_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.add_model(FIRST, "mine")
    SECOND.write_file(tmp_path / "mine")
    with pytest.raises(FedcellError, match="Give a whole path"):
        store.load_model("mine")
    assert store.load_model("./mine").digest == SECOND.digest


def test_removing_spares_the_default_and_the_starter():
    store.set_default_model(store.add_model(FIRST, "mine"))
    for name in ("mine", "starter"):
        with pytest.raises(FedcellError, match=name):
            store.remove_model(name)
    store.set_default_model("starter")
    path = store.find_model("mine").path
    store.remove_model("mine")
    assert not path.exists()
    assert store.find_model("mine") is None
    assert store.get_previous_model_name() is None


@pytest.mark.process
def test_processes_that_add_at_once_lose_nothing(tmp_path):
    script = """
import sys
from pathlib import Path
from napari_fedcell.models import store
model = store.load_model(Path(sys.argv[1]))
for number in range(20):
    store.add_model(model, f"round {number}.")
assert "torch" not in sys.modules
"""
    FIRST.write_file(tmp_path / "a")
    SECOND.write_file(tmp_path / "b")
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path / name]) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    digests = [store.load_model(model.name).digest for model in store.list_models() if "round" in model.name]
    assert (digests.count(FIRST.digest), digests.count(SECOND.digest)) == (20, 20)


def test_a_standard_model_goes_to_cellpose_3_and_back(tmp_path):
    store.export_model(create_unet_model(STANDARD_WIDTHS, 0), tmp_path / "x")
    model = store.load_model(tmp_path / "x")
    assert "diam_mean" in torch.load(tmp_path / "x", weights_only=True)
    assert model.info.widths == STANDARD_WIDTHS
    with pytest.raises(FedcellError, match="standard width"):
        store.export_model(store.load_model("generalist"), tmp_path / "generalist.pt")


def test_the_commands(fedcell, tmp_path):
    FIRST.write_file(tmp_path / "lab [b].safetensors")
    assert fedcell("models", "add", tmp_path / "lab [b].safetensors").returncode == 0
    assert fedcell("models", "use", "lab [b]").returncode == 0
    listing = fedcell("models", "list").stdout
    assert "* lab [b]" in listing
    assert "cyto3" in listing
    assert "CC-BY-NC" in listing
    assert fedcell("models", "export", "lab [b]", tmp_path / "out.safetensors").returncode == 0
    assert store.load_model(tmp_path / "out.safetensors").digest == FIRST.digest
    refused = fedcell("models", "get", "cyto4")
    assert refused.returncode == 1
    assert "cyto4" in refused.stderr


def test_exporting_never_replaces_a_file_that_is_no_model(tmp_path):
    (photo := tmp_path / "precious.tif").write_bytes(b"II*\0 pixels")
    with pytest.raises(FedcellError, match="is not a model"):
        store.export_model(store.load_model("starter"), photo)
    assert photo.read_bytes() == b"II*\0 pixels"


def test_exporting_backs_up_an_existing_model_file(tmp_path):
    models = [create_unet_model((4, 4, 4, 4), seed) for seed in range(3)]
    for model in models:
        export_model(model, tmp_path / "m.safetensors")
    assert {load_model(path).digest for path in tmp_path.iterdir()} == {model.digest for model in models}

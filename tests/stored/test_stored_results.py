"""The results and corrections in the archives since 0.2.0 still apply, and stopped work resumes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from stored_archives import RELEASES

from napari_fedcell import load_model, measure, track
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.annotation.volume_corrections import read_volume_corrections
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.federation.client.state import get_privacy_ledger
from napari_fedcell.io.readers import read_image
from napari_fedcell.models.training_record import read_fingerprints
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.simulation.run import ComputeSettings, StudyRunner
from napari_fedcell.simulation.study import read_study
from napari_fedcell.tasks.cells.loading import CellDatasetLoader
from napari_fedcell.tasks.prediction import predict_files

pytestmark = pytest.mark.parametrize("stored", RELEASES[1:], indirect=True)


@pytest.mark.slow
def test_the_batch_resumes_with_its_design_nuclei_and_exclusions(stored):
    output_directory = stored / "batch" / "out"
    expected = pd.read_csv(output_directory / "cells.csv")
    (stored / "batch" / "design.csv").unlink()
    inputs = [stored / "batch" / name for name in ("treated", "untreated")]
    settings = SegmentSettings(diameter=20, channels=(0, 1))
    result = segment_files(inputs, output_directory, load_model("starter"), settings, nuclei=True)
    assert [image.skipped for image in result.images] == [True] * 4
    cells = pd.read_csv(output_directory / "cells.csv")
    pd.testing.assert_frame_equal(cells[expected.columns], expected)
    design = cells[["image", "condition", "replicate"]].drop_duplicates().sort_values("image")
    assert design.to_numpy().tolist() == [["a", "treated", 0], ["b", "untreated", 0], ["c", "treated", 1]]
    assert 1 not in set(cells.query("image == 'a'")["label"])
    assert cells["nucleus_count"].any()
    assert len(measure(output_directory)) == len(cells)


@pytest.mark.slow
def test_the_corrections_apply(stored):
    tracks = track(stored / "corrected" / "film_masks.tif").tracks
    assert sorted(tracks["frames"]) == [3, 3, 6, 6]
    stack = read_image(stored / "corrected" / "stack.tif")
    np.testing.assert_array_equal(read_volume_corrections(stack, 0)[0], stack.data)
    project = Project(stored / "images")
    key = PlaneKey(file="film.tif")
    draft = project.load_annotation(key, project.open_image(key))
    np.testing.assert_array_equal(draft.erased, np.eye(*draft.labels.shape))


@pytest.mark.slow
def test_the_models_load_with_what_they_learned_from(stored):
    (image,) = CellDatasetLoader(stored / "labelled").load_images()
    assert image.checksum in read_fingerprints(load_model(stored / "trained.safetensors").info)
    assert load_model(stored / "bioimageio.zip").info.widths == (4, 8, 8, 8)
    shutil.unpack_archive(stored / "convnext.zip", stored)
    assert load_model(stored / "convnext.safetensors").info.architecture == "convnext-unet"
    assert get_privacy_ledger().compute_spent_epsilon(1e-5) > 1


@pytest.mark.slow
def test_the_prediction_is_not_repeated(stored):
    messages = []
    scans = stored / "predicted" / "scans"
    model = load_model(stored / "lesions.safetensors")
    assert not predict_files([scans], scans.with_name("out"), model, log_message=messages.append)
    assert messages[0] == "p0: done before"


@pytest.mark.slow
def test_the_stopped_study_trains_only_its_remaining_steps(stored):
    directory = stored / "study"
    study = read_study(str(directory / "study.toml"), overrides=[f"model={directory / 'start.safetensors'}"])
    events = []
    settings = ComputeSettings(threads=1, device="cpu")
    runner = StudyRunner(study, directory / "sites", directory / "out", settings, events.append)
    runner.run_arms()
    assert sum(event.message.endswith("training") for event in events) == 6
    assert (directory / "out" / "seed-0" / "joined" / "result.json").is_file()

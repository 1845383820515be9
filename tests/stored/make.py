"""Archive what this version stores, for later versions to open: python tests/stored/make.py

Run it once for each release that changes a format. Never regenerate a previous release's archive.
Its keys are generated for it, and belong to a server that only ever listened on loopback.
"""

import os
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import tifffile

sys.path.insert(0, str(Path(__file__).parents[1]))

from drawn_cells import create_five_cell_labels
from drawn_tissue import create_tiny_grading_options, write_brain_scans
from federation_harness import FederationHarness, create_tiny_model
from moving_cells import draw_moving_cells, write_time_lapse
from stored_archives import pack_archive

from napari_fedcell import __version__, load_model, train
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.annotation.track_corrections import TrackCorrection, TrackCorrectionStore
from napari_fedcell.annotation.volume_corrections import VolumeCorrectionStore
from napari_fedcell.batch.review import list_review_images, update_results
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.cli import app
from napari_fedcell.errors import Cancelled
from napari_fedcell.federation.client.hold_out_record import load_federated_split
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_privacy_ledger
from napari_fedcell.federation.privacy.accounting import PrivacyCharge
from napari_fedcell.federation.protocol.plan import PrivacySettings
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.io.readers import read_image
from napari_fedcell.measurement.exclusions import create_cell_exclusion
from napari_fedcell.models.bioimageio_package import write_package
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.simulation.privacy_study import PrivacyStudyRunner, create_privacy_study
from napari_fedcell.simulation.run import ComputeSettings, StudyRunner
from napari_fedcell.simulation.study import read_study
from napari_fedcell.tasks.prediction import predict_files
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ignore_progress

MINIMAL_WIDTHS = (2, 2, 2, 2)
STUDY = """
title = "Stored"
steps = 8
curve_points = 0
plan = { rounds = 4, crop_size = 32, batch_size = 2, tuning = 0 }
layouts = [{ train = "*/train", test = "*/test" }]
arms = [{ name = "central", kind = "central" }, { name = "joined", kind = "federated" }]
"""


def store_project(directory):
    directory.mkdir()
    labels = create_five_cell_labels()
    box = ((-0.5, -0.5), (-0.5, 30.5), (30.5, 30.5), (30.5, -0.5))
    tifffile.imwrite(directory / "a.tif", (labels > 0).astype(np.uint8))
    tifffile.imwrite(
        directory / "film.tif", np.uint8([labels > 0] * 2), imagej=True, metadata={"axes": "TYX"}
    )
    project = Project(directory)
    project.set_channels((0,))
    project.save_annotation(PlaneKey(file="a.tif"), Annotation(labels, "finished"))
    project.save_annotation(
        PlaneKey(file="film.tif"), Annotation(labels, "draft", erased=np.eye(*labels.shape) > 0)
    )
    project.save_annotation(PlaneKey(file="film.tif", t=1), Annotation(labels, "regions", (box,)))
    project.set_as_current()


def store_federation(scratch_directory, directory):
    scratch_directory.mkdir()
    with closing(FederationHarness(scratch_directory)) as federation:
        federation.start_server(rounds=2, min_labs=1, strategy="block-momentum", operator="Imaging core")
        federation.create_invite("Invited only")
        lab = federation.add_client("Łódź imaging")
        lab.start("--yes")
        assert lab.wait_for_exit() == 0
    ignored_files = shutil.ignore_patterns("*.lock", "output", "trained")
    shutil.copytree(federation.state_directory.path, directory / "state", ignore=ignored_files)
    shutil.copytree(lab.home, directory / "home", ignore=ignored_files)


def store_lab_records(directory):
    """The records that a real trainer writes, and the federation's stub does not."""
    write_site(directory / "labelled", "fluorescence", 1, 0, shape=(160, 160), diameter=16)
    model = create_tiny_model(MINIMAL_WIDTHS)
    train(directory / "labelled", directory / "trained.safetensors", model, epochs=1)
    load_federated_split(ClientOptions(data=directory / "labelled"), model.info, ignore_progress)
    charge = PrivacyCharge(noise_multiplier=2, sample_rate=0.5, step_count=2)
    get_privacy_ledger().add_charge(charge, PrivacySettings(epsilon=8))


def store_batch(directory):
    """A design, nuclei, exclusions and exports."""
    inputs = [directory / "treated", directory / "untreated"]
    rows = ["image,condition,replicate"]
    for seed, name in enumerate("abcd"):
        path = inputs[seed % 2] / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels, _ = generate_cells(seed, shape=(64, 64), diameter=20)
        tifffile.imwrite(path, np.stack([pixels] * 2), imagej=True, metadata={"axes": "CYX"})
        rows.append(f"{name}.tif,{path.parent.name},{seed // 2}")
    (directory / "design.csv").write_text("\n".join(rows))
    settings = SegmentSettings(diameter=20, channels=(0, 1))
    options = {"design": directory / "design.csv", "nuclei": True, "formats": ["geojson"]}
    assert not segment_files(inputs, directory / "out", load_model("starter"), settings, **options).failures
    images = {image.file.name: image for image in list_review_images(directory / "out")}
    images["d"].set_exclusion("out of focus")
    with images["a"].edit_exclusions() as record:
        record.cells.append(create_cell_exclusion(images["a"].read_labels(), 0, 1, "debris"))
    update_results(directory / "out")


def store_corrections(directory):
    """A tracked time-lapse with a cut track, and a stack with a corrected 3D cell."""
    directory.mkdir()
    path = write_time_lapse(directory / "film_masks.tif", draw_moving_cells())
    cut = TrackCorrection(kind="cut", points=((3, 15, 24),))
    TrackCorrectionStore(path, is_image=False).write_corrections([cut])
    app(["track", str(path), "--out", str(directory / "out")], standalone_mode=False)
    corrections = np.zeros((5, 16, 16), np.uint16)
    corrections[1:4, 2:6, 2:6] = 8
    tifffile.imwrite(directory / "stack.tif", corrections, imagej=True, metadata={"axes": "ZYX"})
    VolumeCorrectionStore(read_image(directory / "stack.tif"), 0, 0).write_corrections(corrections)


def store_studies(directory):
    """A study that was stopped within its second arm, and a privacy study."""
    for seed, site in enumerate("ab"):
        for split, count in {"train": 3, "test": 1}.items():
            site_directory = directory / "sites" / site / split
            write_site(site_directory, "fluorescence", count, 10 * count + seed, shape=(48, 48), diameter=16)
    (directory / "study.toml").write_text(STUDY)

    def cancel_second_round(event):
        if any((directory / "out").glob("seed-0/joined/**/round-0001*")):
            raise Cancelled

    create_tiny_model(MINIMAL_WIDTHS).write_file(directory / "start.safetensors")
    model_override = f"model={directory / 'start.safetensors'}"
    study = read_study(str(directory / "study.toml"), overrides=[model_override])
    settings = ComputeSettings(threads=1, device="cpu")
    with suppress(Cancelled):
        StudyRunner(study, directory / "sites", directory / "out", settings, cancel_second_round).run_arms()
    privacy_study = create_privacy_study([model_override, "epsilons=[8]"], quick=True)
    runner = PrivacyStudyRunner(privacy_study, directory / "sites" / "a", "cpu", None, ignore_progress)
    runner.run_arms(directory / "privacy", print)


def flatten_weights(model):
    """Constant weights compress well."""
    return Model(model.info, {name: np.full_like(array, 0.01) for name, array in model.weights.items()})


def store_models(scratch_directory, directory):
    options = create_tiny_grading_options(scratch_directory) | {"classes": ["few", "many"]}
    grader = load_task("grading").create_model(options, 0)
    flatten_weights(grader).write_file(directory / "grading.safetensors")
    for task, patch in {"lesions": [16] * 3, "lesions-2d": [32] * 2}.items():
        options = {"width": 2, "voxel_size": 8, "patch": patch}
        load_task(task).create_model(options, 0).write_file(directory / f"{task}.safetensors")
    scans = write_brain_scans(directory / "predicted" / "scans", [0])
    assert not predict_files([scans], scans.with_name("out"), load_model(directory / "lesions.safetensors"))
    packaged = create_tiny_model()
    packaged.weights["output.2.bias"] += 1  # a package's test output must exceed its tolerance
    write_package(packaged, directory / "bioimageio.zip")
    # In an archive of its own, so that only its test unpacks 26 MB.
    flatten_weights(load_model("generalist")).write_file(scratch_directory / "large" / "convnext.safetensors")
    shutil.make_archive(str(directory / "convnext"), "zip", scratch_directory / "large")


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch_directory = Path(name).resolve()
        directory = scratch_directory / "stored"
        directory.mkdir()
        os.environ |= {"FEDCELL_HOME": str(scratch_directory / "operator"), "no_proxy": "*"}
        store_models(scratch_directory, directory)
        store_federation(scratch_directory / "federation", directory)
        store_batch(directory / "batch")
        store_corrections(directory / "corrected")
        store_studies(directory / "study")
        os.environ["FEDCELL_HOME"] = str(directory / "home")
        store_project(directory / "images")
        store_lab_records(directory)
        for pattern in ("home/cache", "home/logs", "*/out/figures", "*/out/replaced"):  # never read again
            for path in list(directory.glob(pattern)):
                shutil.rmtree(path)
        pack_archive(directory, __version__)


if __name__ == "__main__":
    main()

import gzip
import itertools
import os
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from drawn_tissue import generate_brain_scan, write_brain_scans
from hypothesis import given
from hypothesis import strategies as st
from nibabel import orientations
from scipy import stats

from napari_fedcell import FedcellError, load_model, segment, train
from napari_fedcell.models.store import add_model, set_default_model
from napari_fedcell.tasks.base import DatasetRequest, ModelPair
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.lesions.dataset import ScanEntry, find_scans
from napari_fedcell.tasks.lesions.networks import SliceSettings, StuNet
from napari_fedcell.tasks.lesions.scans import read_mask, read_scan
from napari_fedcell.tasks.lesions.statistics import build_lesion_sections
from napari_fedcell.tasks.prediction import predict_files
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ignore_progress

TILTED = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.1, 0.2, -0.15) * (-4, 4, 6), (70, -90, 5)
)
orientation = st.tuples(st.permutations(range(3)), st.tuples(*[st.sampled_from((1, -1))] * 3))


def reorient_image(voxels, order, signs):
    return nibabel.Nifti1Image(voxels, TILTED).as_reoriented(np.column_stack([order, signs]))


def load_split(directory):
    return DatasetSplit(
        "lesions", load_task("lesions").load_dataset(DatasetRequest(directory), ignore_progress)
    )


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


@given(orientation, orientation)
def test_in_any_orientation_a_mask_returns_to_its_scans_grid(tmp_path, scan_orientation, mask_orientation):
    voxels, mask = generate_brain_scan(0, (6, 7, 8))
    mask[0, 1, 2] = 1
    reorient_image(voxels, *scan_orientation).to_filename(tmp_path / "a.nii")
    reorient_image(mask, *mask_orientation).to_filename(tmp_path / "a_masks.nii")
    scan = read_scan(tmp_path / "a.nii")
    assert orientations.aff2axcodes(scan.affine) == ("S", "A", "R")
    assert np.allclose(scan.spacing, (6, 4, 4))
    scan.write_mask(read_mask(tmp_path / "a_masks.nii", scan), tmp_path / "out.nii.gz")
    written = nibabel.load(tmp_path / "out.nii.gz")
    expected = reorient_image(mask, *scan_orientation)
    assert np.array_equal(written.dataobj, expected.dataobj)
    assert np.allclose(written.affine, expected.affine)


@pytest.mark.slow
def test_a_model_finds_the_lesion_in_a_new_scan_on_its_own_grid(lesion_model, tmp_path):
    voxels, mask = generate_brain_scan(50)
    reorient_image(voxels, (0, 1, 2), (1, 1, 1)).to_filename(tmp_path / "a.nii.gz")
    reorient_image(voxels * 3.5, (2, 0, 1), (-1, 1, -1)).to_filename(tmp_path / "b_img.nii")
    (tmp_path / "c.nii.gz").write_bytes((tmp_path / "a.nii.gz").read_bytes()[:5000])
    shutil.copy(tmp_path / "a.nii.gz", tmp_path / "d.nii.gz")
    (tmp_path / "d_lesions.nii.gz").write_text("drawn by a person")
    predict_files([tmp_path / "a.nii.gz"], tmp_path / "killed", load_model(lesion_model))
    shutil.copy(tmp_path / "killed" / "a_lesions.nii.gz", tmp_path)  # as if written, but not yet recorded
    shutil.rmtree(tmp_path / "killed")
    for _ in range(2):  # its own results are no inputs
        damaged, conflict = predict_files([tmp_path], tmp_path, load_model(lesion_model))
    assert "c.nii.gz" in damaged
    assert "d_lesions.nii.gz exists" in conflict
    assert (tmp_path / "d_lesions.nii.gz").read_text() == "drawn by a person"
    first, second = (nibabel.load(tmp_path / f"{name}_lesions.nii.gz") for name in "ab")
    assert compute_dice(first.get_fdata() > 0, mask > 0) > 0.7
    assert np.allclose(second.affine, nibabel.load(tmp_path / "b_img.nii").affine)
    assert (
        compute_dice(*(nibabel.as_closest_canonical(image).get_fdata() > 0 for image in (first, second)))
        > 0.99
    )
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert list(table["image"]) == ["a", "b"]
    assert table["millilitres"][0] == pytest.approx(first.get_fdata().sum() * 4 * 4 * 6 / 1000, rel=1e-4)


@pytest.mark.slow
def test_predictions_follow_the_scan_and_edits_to_the_mask(lesion_model, tmp_path):
    def write_scan(seed):
        reorient_image(generate_brain_scan(seed)[0], (0, 1, 2), (1, 1, 1)).to_filename(scan_path)
        os.utime(scan_path, (0, 0))  # uncompressed, so size and mtime never change

    def read_voxel_count():
        return pd.read_csv(tmp_path / "out" / "predictions.csv")["lesion_voxels"].item()

    scan_path = tmp_path / "a.nii"
    mask_path = tmp_path / "out" / "a_lesions.nii.gz"
    model = load_model(lesion_model)
    masks = []
    for seed in (50, 51):
        write_scan(seed)
        assert not predict_files([scan_path], mask_path.parent, model)
        assert read_voxel_count() == nibabel.load(mask_path).get_fdata().sum()
        masks.append(mask_path.read_bytes())
    assert (tmp_path / "out" / "replaced" / "1" / mask_path.name).read_bytes() == masks[0] != masks[1]
    mask = nibabel.load(mask_path)
    nibabel.Nifti1Image(np.zeros(mask.shape, np.uint8), mask.affine).to_filename(mask_path)
    write_scan(50)
    assert "was edited for an earlier version" in predict_files([scan_path], mask_path.parent, model)[0]
    assert read_voxel_count() == 0


@pytest.mark.slow
def test_it_cannot_be_mistaken_for_a_model_of_cells(lesion_model, institutions, tmp_path):
    with pytest.raises(FedcellError, match="fedcell predict"):
        segment(np.eye(64), lesion_model)
    with pytest.raises(FedcellError, match="cannot be the default"):
        set_default_model(add_model(load_model(lesion_model)))
    with pytest.raises(FedcellError, match="not 'grading'"):
        train(institutions, model=lesion_model, task="grading")
    with pytest.raises(FedcellError, match="segments cells"):
        predict_files([institutions / "A"], tmp_path, load_model("starter"))


@pytest.mark.parametrize("directory", ["stroke", "ms"])
def test_real_scans_train_and_get_masks_with_their_own_geometry(directory, shared, tmp_path):
    data = shared / "data" / "lesions" / directory
    model = train(data, task="lesions", network={"width": 2, "voxel_size": 8, "patch": [16] * 3}, epochs=1)
    path = min(data.rglob("*_img.nii.gz"))
    assert not predict_files([path], tmp_path, model)
    scan = nibabel.load(path)
    (written,) = map(nibabel.load, tmp_path.glob("*.nii.gz"))
    assert written.shape == scan.shape
    assert np.allclose(written.affine, scan.affine, atol=1e-5)
    assert written.header.get_zooms() == pytest.approx(scan.header.get_zooms())


def test_bad_files_are_named(tmp_path):
    directory = write_brain_scans(tmp_path / "scans", [0])
    voxels, mask = generate_brain_scan(0)

    def assert_rejected(name, content, expected_message):
        if isinstance(content, bytes):
            (directory / name).write_bytes(content)
        else:
            content.to_filename(directory / name)
        with pytest.raises(FedcellError, match=f"{name}.*{expected_message}"):
            load_split(directory)

    grid = np.diag([-4, 4, 6, 1])
    assert_rejected("p0_masks.nii.gz", nibabel.Nifti1Image(mask, np.eye(4)), "not on the grid")
    assert_rejected("p0_masks.nii.gz", nibabel.Nifti1Image(mask / 2, grid), "fractions")
    assert_rejected(
        "p0_img.nii.gz", nibabel.Nifti1Image(np.stack([voxels] * 2, -1), grid), "not one grey volume"
    )
    assert_rejected("p0_img.nii.gz", nibabel.Nifti1Image(voxels, np.diag([4000, 4, 4, 1])), "mm across")
    assert_rejected("p0_img.nii.gz", gzip.compress(b"no scan"), "NIfTI")
    assert_rejected("p0.nii", nibabel.Nifti1Image(voxels, grid), "Keep one")


def test_a_patients_scans_stay_together_and_unpaired_files_are_reported(tmp_path):
    directory = write_brain_scans(tmp_path / "scans", range(8))
    for path in list(directory.iterdir()):
        path.rename(directory / f"sub-{int(path.name[1]) // 2}_ses-{path.name[1:]}")
    shutil.copy(next(directory.glob("*img*")), directory / "lone.nii.gz")
    data = load_split(directory)
    assert len(data.validation) == 2
    assert len({sample.source for sample in data.validation}) == 1
    assert data.describe_data()[0].startswith("8 scans of 4 patients")
    assert "without a mask: lone" in data.describe_data()[-1]


@pytest.mark.parametrize(
    "pattern",
    ["p{0}_v{1}", "BraTS2021_0000{0}_{1}", "patient {0}/visit{1}", "H{1}/sub-{0}/a", "{2}/case_{0}"],
)
def test_patients_are_read_from_names(pattern, tmp_path):
    for patient, scan in np.ndindex(6, 2):
        for part in ("train/{}.nii", "train/{}_seg.nii", "test/{}.nii", "test/{}_seg.nii"):
            path = tmp_path / part.format(pattern.format(patient, scan, "AB"[scan]))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    entries = [entry for entry in find_scans(tmp_path) if isinstance(entry, ScanEntry)]
    assert len(entries) == 12
    assert len({entry.patient_id for entry in entries}) == (12 if "case" in pattern else 6)


def test_a_patient_with_many_visits_is_still_one(tmp_path):
    for patient, visits in enumerate([2, 7]):
        directory = tmp_path / f"P{patient}"
        directory.mkdir()
        for visit, suffix in itertools.product(range(visits), (".nii", "_seg.nii")):
            (directory / f"visit{visit}{suffix}").touch()
    assert len({entry.patient_id for entry in find_scans(tmp_path)}) == 2


def test_only_a_slice_that_nearly_fits_a_patch_is_one_window():
    assert SliceSettings().get_inference_patch((24, 115, 100)) == (128, 112)
    assert SliceSettings().get_inference_patch((24, 256, 140)) == (112, 144)


def test_the_full_network_has_the_size_of_stu_net_s():
    assert sum(p.numel() for p in StuNet(16, (128, 128, 128)).parameters()) == pytest.approx(14.6e6, rel=0.02)


def test_statistics_go_by_patient():
    first = [0.9, 0.7, 0.6, 0.3]
    second = [0.8, 0.7, 0.4, 0.25]
    sites = list("AABB")
    rows = [
        {"model": model, "site": site, "source": patient, "dice": value + noise}
        for model, values in {"one": first, "other": second}.items()
        for patient, (site, value) in enumerate(zip(sites, values, strict=True))
        for noise in (-0.05, 0.05)
    ]
    sections = build_lesion_sections(pd.DataFrame(rows), [ModelPair("one", "other", ("A", "B"), "all")])
    summary = sections["patients"].table.iloc[0]
    assert (summary["patients"], summary["sd"]) == (4, pytest.approx(np.std(first, ddof=1)))
    assert summary["ANOVA p"] == pytest.approx(stats.f_oneway(first[:2], first[2:]).pvalue)
    assert sections["t-tests"].table["p"][0] == pytest.approx(stats.ttest_rel(first, second).pvalue)

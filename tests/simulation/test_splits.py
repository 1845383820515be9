import shutil

import numpy as np
import pytest
import tifffile

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.simulation.data import load_study_folds
from napari_fedcell.simulation.study import read_study


@pytest.mark.parametrize(
    ("copied", "name", "cause"),
    [
        ("train/generated_000", "test/copy", "same image"),
        ("test/generated_000", "train/other_0", "same image"),
    ],
)
def test_a_test_image_that_also_trains_is_refused(create_runner, sites, tmp_path, copied, name, cause):
    site = shutil.copytree(sites, tmp_path / "data") / "phase"
    for suffix in ("_img.png", "_masks.tif"):
        shutil.copy(site / (copied + suffix), site / (name + suffix))
    with pytest.raises(FedcellError, match=cause):
        create_runner(data=site.parent)


def test_crops_of_one_image_on_both_sides_are_refused(create_runner, sites, tmp_path):
    site = shutil.copytree(sites, tmp_path / "data") / "phase"
    for part, name in (("train", "dish_0"), ("test", "dish_1")):
        for suffix in ("_img.png", "_masks.tif"):
            (site / part / f"generated_000{suffix}").rename(site / part / (name + suffix))
    with pytest.raises(FedcellError, match=r"dish_1 .* dish_0 .* share the source 'dish'"):
        create_runner(data=site.parent)


def test_the_frames_of_a_time_series_stay_together(create_runner, tmp_path):
    for series_index in range(4):
        frames = [generate_cells(3 * series_index + t, shape=(48, 48), diameter=16) for t in range(3)]
        directory = tmp_path / "data" / "lab"
        directory.mkdir(parents=True, exist_ok=True)
        for name, stack in zip(("img", "masks"), zip(*frames, strict=True), strict=True):
            tifffile.imwrite(
                directory / f"film_{series_index}_{name}.tif",
                np.uint16(stack),
                imagej=True,
                metadata={"axes": "TYX"},
            )
    data = create_runner('layouts=[{train="*"}]', data=tmp_path / "data").data
    series_names = [{sample.name[:6] for sample in part} for part in (data.train, data.validation, data.test)]
    assert sorted(map(len, series_names)) == [1, 1, 2]
    assert len(data.test) == 3


def test_one_sites_train_and_test_directories_are_not_taken_for_two_labs(sites):
    (data,) = load_study_folds(read_study("cells-sites"), sites / "phase")
    assert (len(data.train + data.validation), len(data.test), data.test[0].site) == (4, 2, "all")
    with pytest.raises(FedcellError, match="'test' as a site"):
        load_study_folds(read_study("cells-sites", overrides=['layouts=[{train="*"}]']), sites / "phase")


def test_a_sites_directories_may_be_in_upper_case_but_not_missing(sites, study_file, tmp_path):
    study = read_study(str(study_file))
    data = shutil.copytree(sites, tmp_path / "data")
    (data / "phase" / "train").rename(data / "phase" / "Train")
    assert (
        load_study_folds(study, data)[0].compute_digest()
        == load_study_folds(study, sites)[0].compute_digest()
    )
    (data / "phase" / "Train").rename(data / "phase" / "training")
    with pytest.raises(FedcellError, match="phase lacks"):
        load_study_folds(study, data)

"""From directories, archives and slides to usable tiles."""

import shutil
import zipfile
from ctypes.util import find_library

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
from drawn_tissue import encode_rar_archive, generate_tissue_tile, write_slide, write_tissue_tiles

from napari_fedcell import FedcellError
from napari_fedcell.datasets.splits import split_by_source
from napari_fedcell.io import archives
from napari_fedcell.tasks.grading.quality import Defect, detect_defect
from napari_fedcell.tasks.grading.slides import open_tiling
from napari_fedcell.tasks.grading.stains import normalise_stain
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ignore_progress

SUFFIXES = [".zip", ".rar"] if find_library("archive") else [".zip"]


def load_samples(path, **options):
    task = load_task("grading")
    return task.mark_duplicates(task.load_samples(path, options, ignore_progress))


def summarise_samples(samples):
    return sorted(
        (sample.digest, sample.category, sample.source, sample.exclusion_reason) for sample in samples
    )


def write_archive(path, files):
    if path.suffix == ".rar":
        path.write_bytes(encode_rar_archive(files))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_archives_give_what_their_directory_gives(suffix, grades, tmp_path):
    files = {path.relative_to(grades).as_posix(): path.read_bytes() for path in grades.glob("*/*")}
    wrapped = {f"export/{name}": content for name, content in files.items()} | {"__MACOSX/._a.png": b"?"}
    expected = summarise_samples(load_samples(grades))
    assert len(expected) == 20
    assert summarise_samples(load_samples(write_archive(tmp_path / f"all{suffix}", wrapped))) == expected
    by_class = tmp_path / "by class"
    by_class.mkdir()
    write_archive(by_class / f"few{suffix}", {n: c for n, c in files.items() if n.startswith("few")})
    write_archive(by_class / f"many{suffix}", {n[5:]: c for n, c in files.items() if n.startswith("many")})
    assert summarise_samples(load_samples(by_class)) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "name", ["../out.png", "a/../../out.png", "a\\..\\..\\out.png", "C:/out.png", "{}/out.png"]
)
def test_nothing_unpacks_outside_its_directory(suffix, name, tmp_path):
    archive = write_archive(tmp_path / f"a{suffix}", {name.format(tmp_path.as_posix()): b"x"})
    with pytest.raises(FedcellError, match="outside its directory"):
        archives.extract_archive(archive, tmp_path / "into", ignore_progress)
    assert not list(tmp_path.rglob("out.png"))


def test_archives_that_are_too_large_or_damaged_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "RESERVED_BYTES", 1000)
    with pytest.raises(FedcellError, match=r"a\.zip unpacks to over"):
        load_samples(write_archive(tmp_path / "a.zip", {"few/a.png": bytes(10**7)}))
    for name in (f"b{suffix}" for suffix in SUFFIXES):
        path = write_archive(tmp_path / name, {"few/a.png": np.random.default_rng(0).bytes(5000)})
        path.write_bytes(path.read_bytes()[:3000])
        with pytest.raises(FedcellError, match=f"Cannot unpack .*{name}"):
            load_samples(path)
    with pytest.raises(FedcellError, match=r"c\.zip.few.a\.png"):
        load_samples(write_archive(tmp_path / "c.zip", {"few/a.png": b"no picture", "many/b.png": b""}))


def test_the_layout_by_magnification_with_classes_to_choose(tmp_path):
    classes = ["CRC_Grade__1__Well_Diff", "CRC_Grade__2__Mod_Diff"]
    directories = [
        *(f"Graded colon tissue/{name}/{size}" for name in classes for size in ("4x", "20X")),
        "Normal_Colon",
    ]
    for seed, directory in enumerate(directories):
        (tmp_path / directory).mkdir(parents=True)
        PIL.Image.fromarray(generate_tissue_tile(seed)).save(
            tmp_path / directory / f"40x-free P{seed // 2:03}.tif"
        )
    with pytest.raises(FedcellError, match="--classes"):
        load_samples(tmp_path)
    *samples, second = load_samples(tmp_path, classes=[name.lower() for name in classes])
    assert second.exclusion_reason == "in no class"
    assert [(sample.source, sample.data.magnification) for sample in samples] == [
        (source, size) for source in ("000", "001") for size in ("20x", "4x")
    ]
    assert {sample.category for sample in load_samples(tmp_path / "Graded colon tissue")} == set(classes)


@pytest.mark.parametrize(
    "text",
    [
        "file,case_id,magnification\nfew/case0_tile1.png,007,40\nmany/case1_tile1.png,007,40\n",
        "\ufeff;;\r\nMagnification;Case ID;FILE\r\n\r\n"
        "40x; 007 ;few\\Case0_tile1.png\r\n40;007;case1_tile1.png\r\n;;\r\n",
        'file\tcase_id\tmagnification\tnote\n"case0_tile1.png"\t007\t40\ta, b\ncase1_tile1.png\t007\t40',
    ],
)
@pytest.mark.parametrize("name", ["Labels.CSV", "labels.txt", "labels.csv.csv"])
def test_a_table_of_cases_as_people_save_it(text, name, tmp_path):
    (write_tissue_tiles(tmp_path, [0]) / name).write_bytes(text.encode())
    assert [(sample.source, sample.data.magnification) for sample in load_samples(tmp_path)] == [
        ("007", "40x")
    ] * 2


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file,case_id\ncase0_tile1.png,1", "no case for many/case1_tile1.png"),
        (b"name,patient\na,1", "headings file and case_id"),
        (b"file,case_id\n", "rows below them"),
    ],
)
def test_a_table_that_cannot_keep_cases_apart_is_refused(content, expected_message, tmp_path):
    (write_tissue_tiles(tmp_path, [0]) / "labels.csv").write_bytes(content)
    with pytest.raises(FedcellError, match=expected_message):
        load_samples(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "case_count"),
    [
        ("{grade}/{letter}_x{tile}024_y{tile}2.png", 6),
        ("{grade}/2.5x/P{case}_{tile}.png", 6),
        ("train/{grade}/images/{case}-{tile}.png", 6),
        ("{grade}/{letter}/{tile}.png", 6),
        ("{grade}/S21-{case}-{tile}.png", None),
    ],
)
def test_cases_are_read_from_names_or_else_requested(pattern, case_count, tmp_path):
    for case, tile in np.ndindex(6, 2):
        name = pattern.format(grade=["few", "many"][case % 2], case=case, letter="ABCDEF"[case], tile=tile)
        for path in (tmp_path / name, tmp_path / "test" / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(generate_tissue_tile(2 * case + tile, size=32)).save(path)
    if case_count is None:
        with pytest.raises(FedcellError, match=r"only 21.*labels\.csv"):
            load_samples(tmp_path)
    else:
        usable = [sample for sample in load_samples(tmp_path, classes=["few", "many"]) if sample.data]
        assert len(usable) == 12
        assert len({sample.source for sample in usable}) == case_count
        assert {sample.data.magnification for sample in usable} == {"2.5x" if "2.5x" in pattern else ""}


def test_duplicates_are_removed_and_both_if_their_classes_differ(tmp_path):
    write_tissue_tiles(tmp_path, range(2))
    PIL.Image.open(tmp_path / "few" / "case0_tile1.png").resize((90, 90)).rotate(90).save(
        tmp_path / "few" / "x8.jpg"
    )
    shutil.copy(tmp_path / "few" / "case2_tile1.png", tmp_path / "many" / "x9.png")
    excluded = {
        sample.name for sample in load_samples(tmp_path) if sample.exclusion_category == Defect.DUPLICATE
    }
    assert excluded == {"few/x8.jpg", "few/case2_tile1.png", "many/x9.png"}


def create_defective_tiles(tile):
    inked = tile.copy()
    folded = tile.copy()
    cv2.line(inked, (0, 40), (224, 150), (30, 120, 150), 40)
    folded[80:150] = 255 * np.prod([tile[top : top + 70] / 255 for top in (0, 40, 80, 150)], 0)
    blurred = cv2.GaussianBlur(tile, (0, 0), 3)
    glass = np.full_like(tile, 243)
    return {"pen marks": inked, "folded": folded, "blurred": blurred, "no tissue": glass, "": tile}


def test_each_defect_is_distinguished_from_intact_tissue():
    for category, tile in create_defective_tiles(generate_tissue_tile(0, size=224, strength=2)).items():
        defect = detect_defect(tile)
        assert (defect.category if defect else "") == category


@pytest.mark.parametrize("stain", ["macenko", "reinhard"])
def test_normalising_brings_two_labs_colours_together(stain):
    first = generate_tissue_tile(0)
    second = (
        0.8 * generate_tissue_tile(0, stains=((0.5, 0.8, 0.33), (0.2, 0.85, 0.45)), strength=0.6)
    ).astype(np.uint8)
    before = np.abs(first.astype(int) - second).mean()
    assert (
        np.abs(normalise_stain(first, stain).astype(int) - normalise_stain(second, stain)).mean() < before / 3
    )
    for flat in (np.zeros_like(first), np.full_like(first, 255), np.full_like(first, 120)):
        assert np.ptp(normalise_stain(flat, stain), (0, 1)).max() == 0


@pytest.mark.parametrize("name", ["slide.tif", "slide.png"])
def test_a_slide_gives_its_tiles_of_tissue(name, tmp_path):
    PIL.Image.open(write_slide(tmp_path / "slide.tif")).save(tmp_path / "slide.png")
    with open_tiling(tmp_path / name, 160) as tiling:
        assert tiling.grid_shape == (2, 9)
        assert tiling.tile_positions.tolist() == [[0, 2], [1, 0]]
        assert (
            tiling.read_tile(0, 2).mean()
            < tiling.read_tile(1, 0).mean()
            < tiling.read_tile(0, 0).mean()
            == 250
        )
    (tmp_path / "cut.svs").write_bytes((tmp_path / "slide.tif").read_bytes()[:100])
    with pytest.raises(FedcellError, match=r"cut\.svs"), open_tiling(tmp_path / "cut.svs", 160):
        pass


def test_a_large_ome_tiff_is_tiled_by_its_own_pixel_size(tmp_path):
    pixels = tifffile.imread(write_slide(tmp_path / "slide.tif"))
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, photometric="rgb", metadata=sizes)
    with open_tiling(tmp_path / "a.ome.tif", 160) as tiling:
        assert tiling.grid_shape == (1, 4)


@pytest.mark.slow
def test_real_tissue_is_kept_and_split_by_case_within_each_class(shared):
    with open_tiling(shared / "data" / "formats" / "cmu-1-small-region.svs", 160) as tiling:
        assert tiling.tile_shape == (321, 321)
        assert len(tiling.tile_positions) >= 15
        assert not any(detect_defect(tiling.read_tile(*position)) for position in tiling.tile_positions)
    samples = load_samples(shared / "data" / "histology")
    assert len({sample.source for sample in samples}) == 232
    assert not any(sample.exclusion_reason for sample in samples)
    remaining, held_out = split_by_source(samples, 0.25)
    assert not {sample.source for sample in remaining} & {sample.source for sample in held_out}
    assert min(np.unique([sample.category for sample in held_out], return_counts=True)[1]) >= 12

"""The labs of the demo: generated cells, or a directory of real sites."""

from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import write_site

MAX_SITES = 8
# Two styles that are not among the starter's training images.
_GENERATED_STYLES = {"Generated DIC": "dic", "Generated membrane stain": "membrane"}
_GENERATED_IMAGE_COUNTS = {"train": 10, "test": 4}


@dataclass(frozen=True)
class Site:
    """A lab, whose directory has labelled images in `train/` and `test/`."""

    name: str
    directory: Path


def generate_sites(directory: Path) -> list[Site]:
    sites = []
    for index, (name, style) in enumerate(_GENERATED_STYLES.items()):
        for offset, (split, count) in enumerate(_GENERATED_IMAGE_COUNTS.items()):
            write_site(directory / style / split, style, count, seed=2 * index + offset)
        sites.append(Site(name, directory / style))
    return sites


def find_sites(directory: Path, names: list[str]) -> list[Site]:
    """Return the subdirectories that have `train/` and `test/`: all of them, or those in `names`."""
    available_sites = {
        path.parent.name: Site(path.parent.name, path.parent.resolve())
        for path in sorted(directory.glob("[!.]*/train"))
        if path.with_name("test").is_dir()
    }
    if missing := [name for name in names if name not in available_sites]:
        raise FedcellError(f"{directory} has no site '{missing[0]}' with train/ and test/ in it.")
    sites = [available_sites[name] for name in dict.fromkeys(names or available_sites)]
    if not 2 <= len(sites) <= MAX_SITES:
        raise FedcellError(
            f"The demo takes 2 to {MAX_SITES} sites, which are subdirectories of {directory} with train/ and "
            f"test/ in them, and has {len(sites)}. --site NAME picks one."
        )
    return sites

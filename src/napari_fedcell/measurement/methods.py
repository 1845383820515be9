"""A methods paragraph that states the model and the settings that were used."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from napari_fedcell import __version__
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.nuclei import MARGIN_PIXELS
from napari_fedcell.utils.text import format_count

if TYPE_CHECKING:
    from napari_fedcell.models.model import ModelInfo

_ORIGINS = {"trained": "trained on labelled images", "federated": "trained by federated learning"}
_NUCLEI_TEXT = (
    "Each nucleus was assigned to the cell that contained more than half of it. Nuclear and cytoplasmic "
    f"means were taken without a margin of {MARGIN_PIXELS} pixels along the outlines, after subtracting each "
    "image's background, a robust mean of the pixels outside all cells and nuclei."
)
_VOLUME_SENTENCES = {
    "orthogonal": "Z-stacks were segmented in 3D, by combining the flows of their XY, XZ and YZ planes.",
    "stitch": "Z-stacks were segmented plane by plane, and the planes were stitched by overlap.",
}
_SETTINGS = {
    "flow_threshold": "a flow threshold of {:g}",
    "cell_threshold": "a cell probability threshold of {:g}",
    "min_size": "a minimum cell size of {:g} pixels",
}


def format_methods_paragraph(
    model: "ModelInfo | None" = None,
    *,
    digest: str | None = None,
    settings: Mapping[str, Any] | None = None,
    diameter: float | None = None,
    pixel_size: Mapping[str, float] | None = None,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    include_border: bool = False,
    has_nuclei: bool = False,
    volume_methods: Iterable[str] = (),
) -> str:
    """Text for a paper. Without `model` it covers the measurement alone.

    `settings` are the fields of the segmentation's settings, and `diameter` is the one that was used.
    """
    sentences = []
    if model is not None:
        sentences.append(format_model_sentence(model.name, digest, _describe_model(model)))
        sentences += format_settings_sentences(settings or {}, diameter)
        sentences += format_volume_sentences(volume_methods)
    scale = f" at a pixel size of {_format_pixel_size(pixel_size)}" if pixel_size else ""
    border_text = (
        "included in all statistics" if include_border else "counted but left out of the shape statistics"
    )
    sentences += [
        f"Cell shape was measured with napari-fedcell {__version__}{scale}.",
        "The spindle index is the ratio of the major to the minor axis of the ellipse with the same second "
        "moments as the cell's largest connected piece, and cells with an index above "
        f"{elongation_threshold:g} were classed as elongated.",
        f"Cells touching the image border were {border_text}.",
    ]
    return " ".join([*sentences, _NUCLEI_TEXT] if has_nuclei else sentences)


def format_model_sentence(
    name: str, digest: str | None, description: str = "", version: str = __version__
) -> str:
    details = "; ".join(filter(None, [description, digest and f"SHA-256 of the weights {digest[:12]}"]))
    return f"Cells were segmented in napari-fedcell {version} with the model '{name}' ({details})."


def format_volume_sentences(methods: Iterable[str]) -> list[str]:
    return [_VOLUME_SENTENCES[method] for method in sorted(_VOLUME_SENTENCES.keys() & set(methods))]


def format_edits_sentence(image_count: int) -> list[str]:
    return (
        [f"The masks of {format_count(image_count, 'image')} were edited afterwards."] if image_count else []
    )


def _describe_model(model: "ModelInfo") -> str:
    origin = _ORIGINS.get(model.lineage[-1].kind) if model.lineage else None
    return " ".join(filter(None, [model.get_architecture().description, origin]))


def format_settings_sentences(settings: Mapping[str, Any], diameter: float | None) -> list[str]:
    requested_diameter = settings.get("diameter", diameter)
    sentences = []
    if channels := settings.get("channels"):
        nuclei = f" and the nuclei in channel {channels[1]}" if len(channels) > 1 else ""
        counting = " (counting from 0)" if any(isinstance(channel, int) for channel in channels) else ""
        sentences.append(f"The cells were in channel {channels[0]}{nuclei}{counting}.")
    if settings.get("project"):
        sentences.append("Z-stacks were reduced to their maximum intensity projections.")
    if requested_diameter == "auto":
        estimate_text = f", at {diameter:.3g} pixels" if diameter else ""
        sentences.append(f"The cell diameter was estimated automatically{estimate_text}.")
    elif requested_diameter:
        sentences.append(f"The cell diameter was set to {requested_diameter:.4g} pixels.")
    phrases = [phrase.format(settings[key]) for key, phrase in _SETTINGS.items() if key in settings]
    if phrases:
        listed = " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))
        sentences.append(f"Masks were built with {listed}.")
    return sentences


def _format_pixel_size(sizes: Mapping[str, float]) -> str:
    text = (
        f"{sizes['X']:.4g} µm"
        if sizes["X"] == sizes["Y"]
        else f"{sizes['X']:.4g} × {sizes['Y']:.4g} µm (X × Y)"
    )
    return text + (f" and a plane spacing of {sizes['Z']:.4g} µm" if "Z" in sizes else "")

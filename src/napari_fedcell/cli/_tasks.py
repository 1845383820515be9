"""The options for lesions and grading, which `--help` shows only where those are installed."""

from typing import Annotated, Any

from typer import Option

from napari_fedcell.utils.extras import has_research_tasks

IS_HIDDEN = not has_research_tasks()


def _create_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, hidden=IS_HIDDEN, rich_help_panel="Lesions and grading")


TaskOption = Annotated[
    str | None, _create_option("lesions|lesions-2d|grading", "Start a new network for this task.")
]
ClassesOption = Annotated[
    str | None, _create_option("NAME,NAME...", "For grading: the class directories, in order.")
]
NetworkOption = Annotated[
    list[str] | None, _create_option("FIELD=VALUE", "A setting of the new network; may be repeated.")
]


def parse_network_options(classes: str | None, network: list[str] | None) -> dict[str, Any]:
    from napari_fedcell.utils.settings_files import apply_overrides

    names = [name.strip() for name in (classes or "").split(",") if name.strip()]
    return apply_overrides({"classes": names} if names else {}, network or ())

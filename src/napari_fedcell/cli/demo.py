"""`fedcell demo`: the plugin on a sample, or the whole job as one page."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def register_command(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    headless: Annotated[bool, Option("--headless", help="Write a page, and do not open napari.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the page goes. By default, fedcell-demo.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Real sites, each with train/ and test/.")
    ] = None,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this site of --data. Repeat it.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How many rounds the labs train.")] = 4,
    write_experiment: Annotated[
        Path | None, Option(metavar="DIR", help="Only write the tutorial's generated images into DIR.")
    ] = None,
) -> None:
    """Open napari on a sample. Without a display: segment, measure, federate, and write a page."""
    from napari_fedcell.utils.extras import format_install_command, has_display

    if write_experiment:
        from napari_fedcell.datasets.sample_experiment import write_sample_experiment

        write_sample_experiment(write_experiment)
        return typer.echo(f"The sample experiment is in {write_experiment}.")
    if site and not data:
        raise typer.BadParameter("It picks among the sites of --data.", param_hint="--site")
    if not (headless or out or data) and has_display():
        if find_spec("napari"):
            from napari_fedcell.widgets.launch import open_demo

            return open_demo()
        typer.echo(f"Without napari, the demo writes a page. {format_install_command('gui')}", err=True)

    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.demo.run import run_demo

    data_description = f"the sites in {data}" if data else "generated cells"
    typer.echo(f"Segmenting, measuring and federating on this computer, with {data_description}.")
    with show_progress_bar() as progress:
        result = run_demo(out or Path("fedcell-demo"), data, site, rounds=rounds, progress=progress)
    for site_result in result.sites:
        typer.echo(site_result)
    typer.echo(f"Open {result.report_path.resolve()}")

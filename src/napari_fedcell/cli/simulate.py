"""`fedcell simulate`"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def register_command(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    study: Annotated[
        str, Argument(help="A study's file, or the name of a built-in one, such as cells-sites.")
    ],
    data: Annotated[Path, Option(metavar="DIR", help="The labelled images.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the results. An unfinished run there is resumed.")],
    engine: Annotated[str, Option(metavar="local|ray", help="Where the federated labs run.")] = "local",
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="An existing Ray cluster; implies --engine ray.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="A trial of a few minutes.")] = False,
    scale: Annotated[str | None, Option(help="A smaller scale that the study names, such as cpu.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Change a field; may be repeated.")
    ] = None,
    arms: Annotated[list[str] | None, Option("--arm", help="Run only this arm; may be repeated.")] = None,
    threads: Annotated[int | None, Option(help="Processor threads for a lab.")] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda|mps")] = "auto",
) -> None:
    """Run a study of federated training, and write its tables and report."""
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.errors import FedcellError
    from napari_fedcell.simulation.study import PRIVACY_STUDY_NAME, read_study

    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for scoring; the trainer has its own setting
    if study.lower() == PRIVACY_STUDY_NAME:
        if engine != "local" or address or scale or arms:
            raise FedcellError(f"{PRIVACY_STUDY_NAME} takes none of --engine, --address, --scale and --arm.")
        return _simulate_privacy(data, out, overrides or (), quick, device, threads)
    parsed_study = read_study(study, scale, overrides or (), quick)

    from napari_fedcell.simulation.run import ComputeSettings, StudyRunner

    compute_settings = ComputeSettings.model_validate(
        {"engine": "ray" if address else engine, "address": address, "device": device, "threads": threads}
    )
    with show_progress_bar() as progress:
        runner = StudyRunner(parsed_study, data, out, compute_settings, progress)
        runner.run_arms(arms or (), lambda line: print(line, flush=True))
        report_path = runner.write_report()
    typer.echo(f"Wrote {report_path}")


def _simulate_privacy(
    data: Path, out: Path, overrides: Sequence[str], quick: bool, device: str, threads: int | None
) -> None:
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.simulation.privacy_report import write_privacy_report
    from napari_fedcell.simulation.privacy_study import PrivacyStudyRunner, create_privacy_study
    from napari_fedcell.simulation.run import ComputeSettings

    study = create_privacy_study(overrides, quick)
    settings = ComputeSettings.model_validate({"device": device, "threads": threads})
    with show_progress_bar() as progress:
        runner = PrivacyStudyRunner(study, data, settings.device, settings.threads, progress)
        results = runner.run_arms(out, typer.echo)
    typer.echo(f"Wrote {write_privacy_report(results, out, study.is_trial)}")

"""`fedcell serve`"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from napari_fedcell.cli import _tasks


def register_command(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    state_dir: Annotated[Path, Argument(help="Keeps keys, labs and rounds. An existing one is resumed.")],
    host: Annotated[str, Option(help="Where to listen; 0.0.0.0 lets other computers in.")] = "127.0.0.1",
    port: Annotated[int | None, Option(help="At first 8443; 0 picks a free one.")] = None,
    model: Annotated[
        str | None, Option(help="The starting model, by name or file; at first generalist.")
    ] = None,
    rounds: Annotated[int | None, Option(help="The rounds of a cycle; for cells, at first 10.")] = None,
    min_labs: Annotated[int | None, Option(help="Labs that a round needs; at first 3.")] = None,
    local_epochs: Annotated[int | None, Option(help="Fixed epochs a round, not a time budget.")] = None,
    strategy: Annotated[
        str | None,
        Option(
            help="block-momentum (for cells, at first), fedavg, plain-fedavg, fedprox, fedavgm, "
            "fedadam, fedyogi, median or trimmed-mean."
        ),
    ] = None,
    plan: Annotated[
        Path | None, Option(help="A TOML file with the plan. The options above override it.")
    ] = None,
    epsilon: Annotated[
        float | None, Option(help="Differential privacy for each source image; lower is more private.")
    ] = None,
    operator: Annotated[str | None, Option(help="Who runs the server, for the consent sheet.")] = None,
    contact: Annotated[str | None, Option(help="How a lab reaches the operator.")] = None,
    purpose: Annotated[str | None, Option(help="What the model is trained for.")] = None,
    model_terms: Annotated[str | None, Option(help="Who may use the model, and for what.")] = None,
    public_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The address that invites and the certificate carry.")
    ] = None,
    certificate: Annotated[Path | None, Option(help="The institution's certificate chain (PEM).")] = None,
    certificate_key: Annotated[Path | None, Option(help="Its key (PEM).")] = None,
    authority: Annotated[
        Path | None, Option(help="Its authority (PEM), if the labs do not trust it yet.")
    ] = None,
    task: _tasks.TaskOption = None,
    classes: _tasks.ClassesOption = None,
    network: _tasks.NetworkOption = None,
) -> None:
    """Run a federation's server until it is stopped."""
    from napari_fedcell.cli._signals import create_stop_event

    stop_event = create_stop_event()

    from napari_fedcell.cli._models import load_model_with_licence
    from napari_fedcell.federation.server import serving
    from napari_fedcell.models.store import find_model

    if model and (entry := find_model(model)) and entry.path is None:
        load_model_with_licence(model)  # downloads it

    def print_message(text: str) -> None:
        with suppress(OSError):  # a log on a full disk must not stop the server
            typer.echo(text)

    changes: dict[str, object] = {
        "rounds": rounds,
        "min_labs": min_labs,
        "local_epochs": local_epochs,
        "strategy": strategy,
    }
    changes |= {"operator": operator, "contact": contact, "purpose": purpose, "model_terms": model_terms}
    changes["privacy"] = None if epsilon is None else {"epsilon": epsilon}
    options = serving.ServeOptions(
        host=host,
        port=port,
        public_address=public_address,
        model=model,
        task=task,
        network=_tasks.parse_network_options(classes, network),
        plan_file=plan,
        plan_changes={name: value for name, value in changes.items() if value is not None},
        certificate=certificate,
        certificate_key=certificate_key,
        authority=authority,
    )
    serving.run_server(state_dir, options, print_message, stop_event)

"""A complete federation on this computer, with a real server and real lab processes."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tomli_w

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.options import ClientOptions, ClientPhase, ClientStatus, ConsentRequest
from napari_fedcell.federation.client.process import ClientProcess
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.models.model import Model
from napari_fedcell.utils.child_process import iterate_events
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import write_bytes

PROGRESS_STEPS_PER_ROUND = 100  # of the progress bar


def run_loopback_federation(
    model: Model,
    data_directories: dict[str, Path],
    workdir: Path,
    *,
    rounds: int,
    local_epochs: int | None = None,
    progress: ProgressCallback = ignore_progress,
    **plan: Any,
) -> Model:
    """Train `model` on the labs' data directories, and return the last global model.

    `plan` takes the other fields of `FederationPlan`. The server's state stays in `workdir`/server.
    """
    federation_plan = FederationPlan.model_validate(
        {"min_labs": len(data_directories), "rounds": rounds, "local_epochs": local_epochs, "tuning": 0}
        | plan
    )
    state_directory = workdir / "server"
    if state_directory.exists():
        raise FedcellError(f"{state_directory} contains a previous federation. Use an empty directory.")
    model_file = workdir / "start.safetensors"
    model.write_file(model_file)
    plan_file = workdir / "plan.toml"
    write_bytes(plan_file, tomli_w.dumps(federation_plan.model_dump(exclude_none=True)).encode())
    threads = max(1, (os.cpu_count() or 1) // len(data_directories))
    progress(Progress(0, 0, "Starting the server"))
    with ExitStack() as stack:
        arguments = ("--port", 0, "--model", model_file, "--plan", plan_file)
        server = stack.enter_context(ServerProcess(state_directory, *arguments, log=workdir / "server.log"))
        clients = []
        for index, (name, data_directory) in enumerate(data_directories.items(), 1):
            invite = ClientRegistry(server.state_directory).create_invite(name)
            options = ClientOptions(data=data_directory, invite=invite, threads=threads)
            client = ClientProcess(options, name, FEDCELL_HOME=str(workdir / f"lab-{index}"), no_proxy="*")
            clients.append(stack.enter_context(client))
        _wait_for_clients(server, clients, rounds, progress)
    history = RoundHistory(server.state_directory.rounds_directory)
    return history.load_model(history.last_round.number)


def _wait_for_clients(
    server: ServerProcess, clients: list[ClientProcess], round_count: int, progress: ProgressCallback
) -> None:
    """Consent on each lab's behalf, and report the slowest lab's progress until all have finished."""
    completed_rounds = dict.fromkeys(clients, 0.0)
    for client, event in iterate_events(*clients):
        server.check_running()
        if isinstance(event, ConsentRequest):
            client.send_consent(True)
        elif isinstance(event, ClientStatus) and event.phase == ClientPhase.TRAINING:
            completed_rounds[client] = event.round + event.done / max(event.total, 1)
        elif client.is_finished:
            completed_rounds[client] = round_count
        slowest = min(completed_rounds.values())
        message = f"Federated round {min(int(slowest) + 1, round_count)} of {round_count}"
        step_count = PROGRESS_STEPS_PER_ROUND * round_count
        progress(Progress(round(PROGRESS_STEPS_PER_ROUND * slowest), step_count, message))

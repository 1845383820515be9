"""Training one arm of a study, with a checkpoint after each round."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_fedcell.datasets.dataset import Dataset
from napari_fedcell.federation.local import FailFastObserver
from napari_fedcell.federation.protocol.plan import ServerLimits
from napari_fedcell.federation.server.history import RoundHistory, RoundRecord
from napari_fedcell.federation.server.round_loop import RoundLoop
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.simulation.arm_setup import ArmClient, ArmSetup
from napari_fedcell.simulation.clients import (
    ClientStateStore,
    SimulatedClient,
    SimulatedClientConfig,
    read_training_log,
)
from napari_fedcell.simulation.engines.base import EngineTransport, SimulationEngine
from napari_fedcell.simulation.study import ArmKind
from napari_fedcell.tasks.lab_model import select_lab_model
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.training.loop import TrainProgress
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.storage import VersionedRecord

RETAINED_ROUND_COUNT = 1


class ResourceUsage(VersionedRecord):
    """The wall and CPU time of an arm's finished rounds, summed over restarts."""

    seconds: float = 0
    processor_seconds: float = 0


def _create_client_config(
    client: ArmClient, task_name: str, device: str, threads: int | None
) -> SimulatedClientConfig:
    partition = client.partition
    config = SimulatedClientConfig(
        partition.client_name, task_name, partition.samples, client.step_count, device, threads
    )
    if client.split and client.is_realistic:
        return replace(config, samples=client.split.training, validation_samples=client.split.validation)
    return config


class ArmTrainer(FailFastObserver):
    """`directory` holds the checkpoints, so a killed process loses at most one round."""

    def __init__(
        self,
        setup: ArmSetup,
        initial_model: Model,
        directory: Path,
        device: str,
        threads: int | None,
        progress: ProgressCallback,
    ) -> None:
        self.setup = setup
        self._initial_model = initial_model
        self._directory = directory
        self._progress = progress
        self._client_configs = [
            _create_client_config(client, setup.task_name, device, threads) for client in setup.clients
        ]
        self._state_store = ClientStateStore(directory)
        self._usage_path = directory / "spent.json"
        self.resource_usage = ResourceUsage()
        if self._usage_path.exists():
            self.resource_usage = ResourceUsage.read_json(self._usage_path)
        self._reset_timers()
        self.transferred_bytes = 0
        self.exclusion_reasons: dict[tuple[int, str], str] = {}
        self.served_round = setup.plan.rounds
        self._steps_done = 0

    def run(self, engine: SimulationEngine) -> tuple[Model | None, list[Model | None]]:
        """Return the global model and each client's model. None stands for one that the arm lacks."""
        indices = range(len(self._client_configs))
        if self.setup.arm.kind == ArmKind.FEDERATED:
            last_model, served_model = self._train_federated(engine)
            return served_model, [self._select_own_model(index, last_model) for index in indices]
        models: list[Model | None] = [self._adapt_model(self._train_alone(index), index) for index in indices]
        if self.setup.arm.kind == ArmKind.ALONE:
            return None, models
        return (models[0] if models else self._initial_model), []

    def load_checkpoint(self, round_number: int, client_index: int = 0) -> Model:
        return read_model(self._get_checkpoint_path(round_number, client_index))

    def iter_round_rows(self) -> Iterator[dict[str, float | str]]:
        for index, client in enumerate(self._client_configs):
            training_log = read_training_log(self._state_store.read_state(index, self.setup.plan.rounds))
            for round_number, (steps, seconds, loss) in enumerate(training_log, 1):
                yield {
                    "round": round_number,
                    "lab": client.name,
                    "cases": len(client.samples),
                    "steps": int(steps),
                    "seconds": seconds,
                    "loss": loss,
                    "left_out": self.exclusion_reasons.get((round_number, client.name), ""),
                }

    def on_round_finished(self, finished: RoundRecord) -> None:
        self._save_checkpoint(finished.number, self._loop.global_model.model)
        self._steps_done = (
            sum(client.step_count for client in self._client_configs)
            * finished.number
            // self.setup.plan.rounds
        )

    def _train_federated(self, engine: SimulationEngine) -> tuple[Model, Model]:
        """Return the last global model, and the one that a server would serve."""
        clients = list(map(SimulatedClient, self._client_configs))
        plan = self.setup.plan
        history = self._open_history("rounds")
        self._loop = RoundLoop(plan, ServerLimits(keep_models=RETAINED_ROUND_COUNT), history)
        self.on_round_finished(history.last_round)
        model = self._loop.run(
            EngineTransport(self._loop, clients, engine, self._state_store, self._report_progress), self
        )
        get_size = partial(self._loop.layout.get_encoded_size, plan.encoding)
        bytes_per_round = get_size() + get_size(plan.strategy.needs_sensitivity)
        self.transferred_bytes = len(clients) * (
            len(self._loop.global_model.serialised_model) + plan.rounds * bytes_per_round
        )
        self.exclusion_reasons = {
            (record.number, client): reason
            for record in history.rounds
            for client, reason in record.left_out.items()
        }
        # A run that was killed during the last evaluation lacks these scores.
        history.add_scores(
            {client.config.name: client.get_scores(model, self._report_progress) for client in clients}
        )
        self.served_round = history.find_best_round(plan) or plan.rounds
        return model, history.load_model(self.served_round)

    def _train_alone(self, index: int) -> Model:
        plan = self.setup.plan.model_copy(update={"anchoring": False})  # as in local training
        client = SimulatedClient(self._client_configs[index])
        history = self._open_history(f"rounds-{index}")
        last_round = history.last_round.number
        model = history.load_model(last_round)
        client.state = self._state_store.read_state(index, last_round)
        self._save_checkpoint(last_round, model, index)
        self._steps_done += client.config.step_count * last_round // plan.rounds
        for round_number in range(last_round + 1, plan.rounds + 1):
            weights = client.train_round(model, plan, round_number, 1.0, self._report_progress).weights
            model = self._derive_model(
                self._initial_model, weights, client.config.step_count * round_number // plan.rounds, client
            )
            self._state_store.write_state(index, round_number, client.state)
            history.add_round(RoundRecord(number=round_number, model=model.digest), model.to_bytes(), {})
            history.prune_checkpoints(RETAINED_ROUND_COUNT)
            self._save_checkpoint(round_number, model, index)
        return model

    def _select_own_model(self, index: int, global_model: Model) -> Model | None:
        """The model is named after the candidate that won."""
        client = self.setup.clients[index]
        config = self._client_configs[index]
        if not (client.split and client.tuning_step_count):
            return None
        if not (path := self._directory / f"own-{index}.safetensors").exists():
            start_model = self._initial_model if client.is_realistic else None
            selection = select_lab_model(
                client.split,
                global_model,
                self.setup.plan.create_train_settings(device=config.device, threads=config.threads),
                tuning_step_count=client.tuning_step_count,
                alone_step_count=client.step_count,
                start_model=start_model,
                default_model=start_model,
                progress=self._report_progress,
            )
            info = selection.model.info
            if selection.winner != Candidate.DEFAULT:
                info = client.split.adapt_model_info(info)
            Model(
                info.model_copy(update={"name": selection.winner.value}), selection.model.weights
            ).write_file(path)
            self._record_usage()
        return read_model(path)

    def _adapt_model(self, model: Model, index: int) -> Model:
        """Add the prediction defaults that local training stores with a model."""
        dataset = Dataset(self._client_configs[index].samples)
        return Model(load_task(self.setup.task_name).adapt_model_info(model.info, dataset), model.weights)

    def _derive_model(
        self, parent: Model, weights: dict[str, np.ndarray], steps: int, client: SimulatedClient
    ) -> Model:
        step = LineageStep(
            kind="trained", description=f"{steps:,} steps on {client.sample_count} cases of a study"
        )
        return parent.derive_model(weights, step, name=self.setup.arm.name, trained_diameter=None)

    def _open_history(self, name: str) -> RoundHistory:
        return RoundHistory.resume_or_create(self._directory / name, self._initial_model)

    def _save_checkpoint(self, round_number: int, model: Model, client_index: int = 0) -> None:
        if round_number in self.setup.curve_rounds:
            model.write_file(self._get_checkpoint_path(round_number, client_index))
        self._record_usage()

    def _get_checkpoint_path(self, round_number: int, client_index: int) -> Path:
        return self._directory / f"curve-{client_index}-{round_number}.safetensors"

    def _record_usage(self) -> None:
        self.resource_usage.seconds += time.perf_counter() - self._wall_start
        self.resource_usage.processor_seconds += time.process_time() - self._cpu_start
        self._reset_timers()
        self.resource_usage.write_json(self._usage_path)

    def _reset_timers(self) -> None:
        self._wall_start = time.perf_counter()
        self._cpu_start = time.process_time()

    def _report_progress(self, event: Progress) -> None:
        if isinstance(event, TrainProgress):
            self._steps_done += 1
        self._progress(Progress(self._steps_done, self.setup.total_step_count, event.message))

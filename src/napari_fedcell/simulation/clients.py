"""A simulated lab: a `ClientTrainer` with a fixed step budget, whose optimiser state is serialised."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.trainer import ClientTrainer, LocalTrainingResult
from napari_fedcell.federation.protocol.messages import Scores
from napari_fedcell.federation.protocol.optimiser_state import deserialise_state, serialise_state
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.registry import TASK_SPECS, load_task
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.storage import write_bytes

TRAINING_LOG_KEY = "log"


@dataclass(frozen=True, eq=False)
class SimulatedClientConfig:
    """Everything needed to construct the client, in this process or on a Ray worker."""

    name: str
    task_name: str
    samples: Sequence[Sample]
    step_count: int
    """Over all rounds."""
    device: str
    threads: int | None
    validation_samples: Sequence[Sample] = ()


class SimulatedClient(ClientTrainer):
    """A round's result depends only on the model and on `state`, the state after the previous round."""

    def __init__(self, config: SimulatedClientConfig) -> None:
        create_objective = partial(load_task(config.task_name).create_objective, config.samples)
        seed_salt = zlib.crc32(config.name.encode())
        super().__init__(create_objective, len(config.samples), seed_salt, config.device, config.threads)
        self.config = config
        self.state = b""
        self._loaded_state: bytes | None = None
        self._training_log = np.zeros((0, 3))

    def train_round(
        self,
        model: Model,
        plan: FederationPlan,
        round_number: int,
        epoch_fraction: float,
        progress: ProgressCallback,
    ) -> LocalTrainingResult:
        self._load_state(model, plan, progress)
        first_step = self.config.step_count * (round_number - 1) // plan.rounds
        end_step = self.config.step_count * round_number // plan.rounds
        step_count = max(1, round(epoch_fraction * (end_step - first_step)))
        start_time = time.perf_counter()
        result = self.train_steps(model, plan, round_number, step_count, progress)
        log_row = [step_count, time.perf_counter() - start_time, result.loss]
        self._training_log = np.vstack([self._training_log, log_row])
        arrays = self.get_trainer(model, plan).get_optimiser_state() | {TRAINING_LOG_KEY: self._training_log}
        self.state = serialise_state({name: array.copy("C") for name, array in arrays.items()})
        self._loaded_state = self.state
        return result

    def evaluate_model(self, model: Model, progress: ProgressCallback) -> Scores:
        config = self.config
        if not config.validation_samples:
            return {}
        scores = load_task(config.task_name).evaluate_model(
            model, config.validation_samples, config.device, progress
        )
        return {name: scores[name] for name in TASK_SPECS[config.task_name].metric_names}

    def _load_state(self, model: Model, plan: FederationPlan, progress: ProgressCallback) -> None:
        if self.state != self._loaded_state:
            arrays = safetensors.numpy.load(self.state) if self.state else {}
            self._training_log = arrays.pop(TRAINING_LOG_KEY, np.zeros((0, 3)))
            self.get_trainer(model, plan, progress).load_optimiser_state(arrays)


def read_training_log(state: bytes) -> np.ndarray:
    """Return (rounds, 3): each trained round's step count, duration in seconds and mean loss."""
    return safetensors.numpy.load(state)[TRAINING_LOG_KEY]


class ClientStateStore:
    """The clients' states after the last finished round and after the current one."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_state(self, client_index: int, round_number: int) -> bytes:
        if not round_number:
            return b""
        path = self._get_path(client_index, round_number)
        try:
            content = path.read_bytes()
            deserialise_state(content)
        except (OSError, ValueError) as error:
            raise FedcellError(
                f"Cannot resume from {path}: {error}. Delete {self._directory} to start this arm again."
            ) from error
        return content

    def write_state(self, client_index: int, round_number: int, state: bytes) -> None:
        write_bytes(self._get_path(client_index, round_number), state)
        self._get_path(client_index, round_number - 2).unlink(missing_ok=True)

    def _get_path(self, client_index: int, round_number: int) -> Path:
        return self._directory / f"lab-{client_index}-after-{round_number}.safetensors"

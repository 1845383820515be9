"""A lab process with the real client and a stub trainer, which adds STEP to every parameter.

Tests control it through files in its home directory. While `hold-N` exists, round N blocks; `stall`
blocks an upload part-way; `fault` names a corruption of the update. `block-N-PHASE` blocks that
phase of secure aggregation in round N; `seed` selects random deltas. It writes `trained`, `stalled` and
`reached-block-N-PHASE`.
"""

import dataclasses
import os
import sys
import time
from functools import partial

import numpy as np

from napari_fedcell.cli import main
from napari_fedcell.federation.client import client
from napari_fedcell.federation.client.connection import ServerConnection
from napari_fedcell.federation.client.trainer import ClientTrainer, LocalTrainingResult
from napari_fedcell.federation.client.update_masker import UpdateMasker
from napari_fedcell.models.model import Model, is_running_statistic
from napari_fedcell.tasks.lab_model import CandidateEvaluations, LabModelSelection
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.utils.progress import Progress
from napari_fedcell.utils.storage import get_data_directory


class StubTrainer(ClientTrainer):
    """Substitutes for a `DatasetTrainer`. With `statistic_value`, it also sets the running statistics."""

    def __init__(self, step, samples=10, fit=None, statistic_value=None):
        super().__init__(create_objective=None, sample_count=samples)
        self.step = step
        self.fit = fit
        self.statistic_value = statistic_value
        self.epoch_fractions = []

    def describe_data(self):
        return ["Stub data."]

    def estimate_round_seconds(self, info, plan):
        return 1.0

    def adapt_model_info(self, info):
        return info

    def get_trainer(self, model, plan, progress):
        return None

    def select_model(self, model, plan, round_count, load_start_model, progress):
        progress(Progress(0, 1, "Scoring the models"))
        evaluations = CandidateEvaluations(None, [])
        return LabModelSelection(
            Model(model.info, self._shift_weights(model)), Candidate.TUNED, Candidate.TUNED, evaluations
        )

    def evaluate_model(self, model, progress):
        return {"ap50": 0.5}

    def train_round(self, model, plan, round_number, epoch_fraction, progress):
        self.epoch_fractions.append(epoch_fraction)
        return LocalTrainingResult(self._shift_weights(model), 1 / round_number, self.fit)

    def _shift_weights(self, model):
        weights = dict(model.weights)
        for name, array in model.weights.items():
            if not is_running_statistic(name):
                weights[name] = array + np.float32(self.step)
            elif self.statistic_value is not None:
                weights[name] = np.full_like(array, self.statistic_value)
        return weights


class RandomStubTrainer(StubTrainer):
    """Its deltas, running statistics and gradients depend on `seed` and `retry_index`."""

    def __init__(self, seed, samples=10):
        super().__init__(0, samples)
        self.seed = seed

    def train_round(self, model, plan, round_number, epoch_fraction, progress):
        rng = np.random.default_rng((self.seed, self.retry_index))
        weights = {
            name: array + rng.normal(0, 0.01, array.shape).astype(np.float32)
            for name, array in model.weights.items()
        }
        squares = {
            name: 10 ** rng.uniform(-9, -6) * rng.random(array.shape) for name, array in weights.items()
        }
        return LocalTrainingResult(weights, 1.0, squared_gradients=squares)


class FileControlledTrainer(StubTrainer):
    def train_round(self, model, plan, round_number, epoch_fraction, progress):
        with (get_data_directory() / "trained").open("a") as file:
            print(round_number, file=file)
        while (get_data_directory() / f"hold-{round_number}").exists():
            progress(Progress(0, 1, "Training"))
            time.sleep(0.05)
        seed_path = get_data_directory() / "seed"
        trainer = RandomStubTrainer(int(seed_path.read_text())) if seed_path.exists() else super()
        return trainer.train_round(model, plan, round_number, epoch_fraction, progress)

    def create_reply(self, *arguments):
        reply = super().create_reply(*arguments)
        fault_path = get_data_directory() / "fault"
        if reply.update_bytes and fault_path.exists():
            return corrupt_reply(reply, fault_path.read_text())
        return reply


def corrupt_reply(reply, fault):
    metrics = reply.metrics
    content = reply.update_bytes
    corrupted_fields = {
        "nan": {"update_bytes": b"\xff" * len(content)},
        "short": {"update_bytes": content[:-1]},
        "huge": {"update_bytes": os.urandom(10 * len(content))},
        "stale": {"metrics": metrics.model_copy(update={"round": metrics.round - 1})},
        "many": {"metrics": metrics.model_copy(update={"samples": 10**9})},
        "negative": {"metrics": metrics.model_copy(update={"samples": -5})},
    }
    return dataclasses.replace(reply, **corrupted_fields[fault])


def run_stub_client(step, sample_count):
    original_send = ServerConnection.send_fleet_request

    def send_fleet_request(connection, endpoint, body):
        response = original_send(connection, endpoint, body)
        while endpoint == "push-object" and (get_data_directory() / "stall").exists():
            (get_data_directory() / "stalled").touch()
            time.sleep(0.05)
        return response

    original_run_phase = UpdateMasker._run_phase

    def run_phase(masker, config, request):
        block_name = f"block-{config.round}-{request.phase}"
        while (get_data_directory() / block_name).exists():
            (get_data_directory() / f"reached-{block_name}").touch()
            time.sleep(0.05)
        return original_run_phase(masker, config, request)

    UpdateMasker._run_phase = run_phase
    trainer = FileControlledTrainer(step, sample_count)
    client.run_client = partial(client.run_client, load_trainer=lambda *_: trainer)
    ServerConnection.send_fleet_request = send_fleet_request
    main()


if __name__ == "__main__":
    run_stub_client(float(sys.argv.pop(1)), int(sys.argv.pop(1)))

"""Helpers of the federation benchmarks: a lab that does not train, and a model to send.

Run as a module, this is `fedcell join` with that lab's work in place of real training.
"""

import os
import subprocess
import time
from pathlib import Path

import numpy as np

from napari_fedcell.cli._signals import create_stop_event
from napari_fedcell.federation.client.trainer import ClientTrainer, LocalTrainingResult
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.models.architectures.cellpose_unet.layout import get_weight_shapes
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.tasks.lab_model import CandidateEvaluations, LabModelSelection
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.utils.processes import start_child_process, terminate_child_process


def create_random_model(widths):
    rng = np.random.default_rng(0)
    weights = {
        name: rng.random(shape, np.float32) for name, shape in sorted(get_weight_shapes(widths).items())
    }
    return Model(ModelInfo(name="random", widths=widths), weights)


class DummyLab(ClientTrainer):
    """A trainer and front end. It changes every weight, since Flower sends equal bytes only once."""

    def __init__(self):
        super().__init__(create_objective=None, sample_count=10)

    def describe_data(self):
        return []

    def estimate_round_seconds(self, info, plan):
        return 0

    def adapt_model_info(self, info):
        return info

    def get_trainer(self, model, plan, progress):
        return None

    def train_round(self, model, plan, round_number, epoch_fraction, progress):
        factor = np.float32(np.random.default_rng().uniform(0.98, 0.99))
        return LocalTrainingResult({name: array * factor for name, array in model.weights.items()}, 1.0)

    def select_model(self, model, plan, round_count, load_start_model, progress):
        evaluations = CandidateEvaluations(None, [])
        return LabModelSelection(model, Candidate.GLOBAL, Candidate.GLOBAL, evaluations)

    def request_consent(self, consent_form):
        return True

    def show_status(self, status):
        pass


def start_labs(stack, server, directory, count):
    labs = []
    for index in range(count):
        environment = {
            "FEDCELL_HOME": str(directory / f"lab-{index}"),
            "INVITE": ClientRegistry(server.state_directory).create_invite(f"lab {index}"),
            "PYTHONPATH": str(Path(__file__).parent),
            "OMP_NUM_THREADS": "1",
            "no_proxy": "*",
        }
        labs.append(
            start_child_process("federation_dummy", environment=environment, stdin=subprocess.DEVNULL)
        )
        stack.callback(terminate_child_process, labs[-1])
    return labs


def check_processes(server, labs):
    """A round would wait for a dead lab for ever."""
    server.check_running()
    if any(lab.poll() for lab in labs):
        raise SystemExit("A lab failed; its error is above.")


def wait_for_log_text(server, labs, text):
    """Return the time at which `text` appears in the server log."""
    while text not in server.read_log():
        check_processes(server, labs)
        time.sleep(0.01)
    return time.perf_counter()


if __name__ == "__main__":
    stop = create_stop_event()

    from napari_fedcell.federation.client.client import run_client
    from napari_fedcell.federation.client.options import ClientOptions

    run_client(
        ClientOptions(data=Path(), invite=os.environ["INVITE"]), DummyLab(), stop, lambda *_: DummyLab()
    )

"""Real servers and lab processes on loopback, for tests."""

import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import tomli_w

from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.federation.server.status import read_status
from napari_fedcell.models.architectures.cellpose_unet.layout import get_weight_shapes
from napari_fedcell.models.model import Model, ModelInfo, is_running_statistic
from napari_fedcell.utils.processes import start_child_process, terminate_child_process

TIMEOUT_SECONDS = 180


def create_tiny_model(widths=(4, 8, 8, 8)):
    rng = np.random.default_rng(0)
    weights = {
        name: (np.ones(shape) if name.endswith("running_var") else rng.normal(0, 0.1, shape)).astype(
            np.float32
        )
        for name, shape in sorted(get_weight_shapes(widths).items())
    }
    return Model(ModelInfo(name="tiny", widths=widths), weights)


def compute_weight_shift(model, initial_model):
    """Return the change of the parameters, which must be equal for all of them."""
    deltas = np.concatenate(
        [
            (model.weights[name] - initial_model.weights[name]).ravel()
            for name in initial_model.weights
            if not is_running_statistic(name)
        ]
    )
    assert np.ptp(deltas) < 0.02 * abs(deltas).max() + 1e-6
    return float(deltas.mean())


def wait_until(condition, describe_state=lambda: ""):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{describe_state()}"
        time.sleep(0.05)
    return result


def has_process_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class StubClient:
    """`fedcell join` with the stub trainer of federation_stub_lab."""

    def __init__(self, federation, name, step, samples):
        self.federation = federation
        self.step = step
        self.samples = samples
        self.invite = federation.create_invite(name)
        self.home = federation.directory / f"lab-{len(federation.clients)}"
        self.home.mkdir()
        self.process = None

    def start(self, *options, **environment):
        environment |= {"FEDCELL_HOME": str(self.home), "PYTHONPATH": str(Path(__file__).parent)}
        arguments = (
            self.step,
            self.samples,
            "join",
            self.invite,
            "--data",
            self.home,
            *(options or ["--yes"]),
        )
        with (self.home / "output").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.process = start_child_process(
                "federation_stub_lab", *arguments, environment=environment, **streams
            )
        self.federation.stack.callback(terminate_child_process, self.process)
        self.federation.stack.callback(self.process.stdin.close)
        return self

    def write_control_file(self, name, content=""):
        (self.home / name).write_text(content)
        return self

    def remove_control_file(self, name):
        (self.home / name).unlink()

    def get_started_rounds(self):
        """The rounds in which it has started training, in order."""
        path = self.home / "trained"
        return list(map(int, path.read_text().split())) if path.exists() else []

    def read_log(self):
        return (self.home / "output").read_text(encoding="utf-8")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait_for_exit(self):
        """Return its exit status."""
        self.federation.wait_until(lambda: self.process.poll() is not None)
        assert "Traceback" not in self.read_log(), self.read_log()
        return self.process.returncode


class FederationHarness:
    def __init__(self, directory):
        self.directory = directory
        self.state_directory = StateDirectory(directory / "state")
        self.stack = ExitStack()
        self.clients = []
        self.initial_model = None

    def start_server(self, *options, model=None, **plan):
        """Start the server. `plan` defaults to the strategy fedavg. A restart keeps the port."""
        if self.initial_model is None:
            self.initial_model = model or create_tiny_model()
            self.initial_model.write_file(self.directory / "start.safetensors")
            options = (*options, "--port", 0, "--model", self.directory / "start.safetensors")
        if plan:
            (self.directory / "plan.toml").write_text(tomli_w.dumps({"strategy": "fedavg"} | plan))
            options = (*options, "--plan", self.directory / "plan.toml")
        self.server = self.stack.enter_context(
            ServerProcess(self.state_directory.path, *options, log=self.directory / "log")
        )
        return self

    def kill_server(self):
        self.server.process.kill()
        self.server.process.wait()

    def close(self):
        self.stack.close()
        assert self.initial_model is None or "Traceback" not in self.server.read_log(), self.server.read_log()

    def create_invite(self, name, **options):
        return ClientRegistry(self.state_directory).create_invite(name, **options)

    def add_client(self, name, step=0.01, samples=10):
        self.clients.append(StubClient(self, name, step, samples))
        return self.clients[-1]

    def get_status(self):
        return read_status(self.state_directory)

    def get_client_states(self):
        return {lab.name: lab.state for lab in self.get_status().labs}

    def load_history(self):
        return RoundHistory(self.state_directory.rounds_directory)

    def get_contributors(self):
        return [sorted(record.labs) for record in self.get_status().rounds[1:]]

    def compute_weight_shift(self):
        history = self.load_history()
        return compute_weight_shift(history.load_model(history.last_round.number), self.initial_model)

    def read_audit_events(self, event):
        return [
            line for line in read_json_lines(self.state_directory.audit_log.path) if line["event"] == event
        ]

    def wait_until(self, condition):
        def read_logs():
            return "\n\n".join(
                [self.server.read_log(), *(lab.read_log() for lab in self.clients if lab.process)]
            )

        return wait_until(condition, read_logs)

    def wait_for_log_message(self, text):
        self.wait_until(lambda: text in self.server.read_log())

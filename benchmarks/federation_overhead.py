"""A round's time and bytes without training, beside stock Flower.

    python benchmarks/federation_overhead.py

Both systems: two labs, three rounds, the 26 MB U-Net, TLS on loopback, through a relay that counts bytes.
Stock Flower is its SuperLink (in memory), two SuperNodes and FedAvg, with the model as a state dict of
NumPy arrays, so that it does not pay for importing torch. Only napari-fedcell authenticates the labs,
asks them for scores and writes each round to disk. Its first round includes each lab's download of the model.
"""

import json
import os
import socket
import socketserver
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import tomli_w
from federation_dummy import create_random_model, start_labs, wait_for_log_text

from napari_fedcell.federation.server.certificates import issue_certificate
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS

ROUNDS = 3
LABS = 2
STOCK_APP = """
import json, pathlib, time
import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    factor = np.float32(np.random.default_rng().uniform(0.98, 0.99))
    arrays = ArrayRecord({name: Array(a.numpy() * factor) for name, a in message.content["arrays"].items()})
    metrics = MetricRecord({"num-examples": 10})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

@server.main()
def main(grid, context):
    directory = pathlib.Path(context.run_config["directory"])
    weights = safetensors.numpy.load_file(directory / "model.safetensors")
    arrays = ArrayRecord({name: Array(array) for name, array in weights.items()})
    while len(list(grid.get_node_ids())) < 2:
        time.sleep(0.1)
    started = time.perf_counter()
    result = FedAvg(fraction_evaluate=0).start(grid, arrays, context.run_config["rounds"])
    outcome = {"seconds": time.perf_counter() - started, "rounds": len(result.train_metrics_clientapp)}
    (directory / "result.json").write_text(json.dumps(outcome))
"""


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port of this computer, and counts the bytes in both directions."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", target_port)
        self.counts = []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, client_address):
        with suppress(OSError), socket.create_connection(self.target) as upstream:
            threading.Thread(target=self._forward_bytes, args=(upstream, request), daemon=True).start()
            self._forward_bytes(request, upstream)

    def _forward_bytes(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**20):
                self.counts.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_fedcell(directory):
    relay = Relay(port := find_free_port())
    arguments = [
        "--port",
        port,
        "--public-address",
        relay.address,
        "--model",
        directory / "model.safetensors",
        "--plan",
        directory / "plan.toml",
    ]
    (directory / "plan.toml").write_text("secure_aggregation = false")  # as in stock Flower's FedAvg
    with ExitStack() as stack:
        server = ServerProcess(
            directory / "state",
            *arguments,
            "--rounds",
            ROUNDS,
            "--min-labs",
            LABS,
            log=directory / "fedcell.log",
        )
        labs = start_labs(stack, stack.enter_context(server), directory, LABS)
        start_time = wait_for_log_text(server, labs, "Round 1 of")
        return wait_for_log_text(server, labs, "Finished") - start_time, sum(relay.counts)


def write_stock_app(directory, port):
    app = {
        "publisher": "benchmark",
        "components": {"serverapp": "stock:server", "clientapp": "stock:client"},
        "config": {"directory": str(directory), "rounds": ROUNDS},
    }
    project = {"project": {"name": "stock", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    connection = {"address": f"127.0.0.1:{port}", "root-certificates": str(directory / "authority.pem")}
    files = {
        "app/stock.py": STOCK_APP,
        "app/pyproject.toml": tomli_w.dumps(project),
        "flwr/config.toml": tomli_w.dumps({"superlink": {"default": "here", "here": connection}}),
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def kill_process_tree(process):
    with suppress(psutil.Error):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                member.kill()
        process.wait()


def run_stock(directory):
    relay = Relay(port := find_free_port())
    scripts = sysconfig.get_path("scripts")
    issue_certificate(directory, ["127.0.0.1"])
    write_stock_app(directory, port)
    # Importing napari_fedcell has switched Flower's telemetry and update check off, also for children.
    path = scripts + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"FLWR_HOME": str(directory / "flwr"), "PATH": path, "no_proxy": "*"}
    with ExitStack() as stack, (directory / "stock.log").open("w") as log:

        def start_process(line):
            program, *arguments = line.split()
            command = [Path(scripts, program), *arguments]
            process = psutil.Popen(
                command, cwd=directory, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
            stack.callback(kill_process_tree, process)
            return process

        superlink = start_process(
            f"flower-superlink --host 127.0.0.1 --port {port} --disable-runtime-dependency-installation "
            "--ssl-ca-certfile authority.pem --ssl-certfile server.pem --ssl-keyfile server.key"
        )
        while superlink.poll() is None and not any(
            connection.status == "LISTEN" for connection in superlink.net_connections()
        ):
            time.sleep(0.1)
        for _ in range(LABS):
            options = f"--host 127.0.0.1 --port {find_free_port()} --root-certificates authority.pem"
            start_process(f"flower-supernode --superlink {relay.address} {options}")
        start_process("flwr run app here --stream").wait()
    if not (directory / "result.json").exists():
        sys.exit((directory / "stock.log").read_text()[-3000:])
    result = json.loads((directory / "result.json").read_text())
    assert result["rounds"] == ROUNDS
    return result["seconds"], sum(relay.counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        (model := create_random_model(STANDARD_WIDTHS)).write_file(Path(name, "model.safetensors"))
        megabytes = len(model.to_bytes()) / 1e6
        print(f"{megabytes:.1f} MB in {len(model.weights)} arrays, {LABS} labs, {ROUNDS} rounds")
        results = []
        for title, run in {"napari-fedcell": run_fedcell, "stock Flower": run_stock}.items():
            results.append(result := run(Path(name)))
            print(
                f"{title:<15}{result[0] / ROUNDS:7.2f} s and {result[1] / ROUNDS / 1e6:6.1f} MB a round",
                flush=True,
            )
    fedcell_result, stock_result = results
    print(
        f"Overhead: {stock_result[0] / fedcell_result[0]:.1f} times lower. "
        f"Bytes: {fedcell_result[1] / stock_result[1]:.2f} of stock Flower's."
    )

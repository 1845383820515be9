"""The slowdown of training, segmenting, joining and a study beside one busy process.

    python benchmarks/contention.py SITE [--workload train]

SITE contains train/ and test/, with images beside their masks. Each workload is the whole command, start-up
included. Run it on an otherwise idle computer; on Linux and Windows it restricts itself to two cores.
For the figures with spin-waiting, run it with GOMP_SPINCOUNT=300000, which is libgomp's default.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.process import ServerProcess

STUDY = """
title = "Contention"
model = "starter"
seeds = [0]
steps = 10
curve_points = 0
arms = [{ name = "central", kind = "central" }]
layouts = [{ train = "train", test = "test" }]
"""


def time_command(directory, *arguments):
    environment = os.environ | {"FEDCELL_HOME": str(directory / "home"), "no_proxy": "*"}
    command = [sys.executable, "-m", "napari_fedcell", *map(str, arguments)]
    start_time = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def time_training(site, directory):
    model_path = directory / "model.safetensors"
    return time_command(directory, "train", site / "train", "--epochs", 2, "--out", model_path)


def time_segmenting(site, directory):
    return time_command(directory, "segment", site / "test", "--out", directory / "masks")


def time_joining(site, directory):
    options = ("--port", 0, "--rounds", 1, "--min-labs", 1, "--local-epochs", 2)
    with ServerProcess(directory / "state", *options, log=directory / "server.log") as server:
        invite = ClientRegistry(server.state_directory).create_invite("lab")
        return time_command(directory, "join", invite, "--data", site / "train", "--yes", "--one-round")


def time_study(site, directory):
    study_path = directory / "study.toml"
    study_path.write_text(STUDY)
    return time_command(directory, "simulate", study_path, "--data", site, "--out", directory / "study")


WORKLOADS = {"train": time_training, "segment": time_segmenting, "join": time_joining, "study": time_study}


@contextmanager
def run_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_workload(name, site, *, is_contended):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if is_contended:
            stack.enter_context(run_busy_process())
        return WORKLOADS[name](site, directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("site", type=Path)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="may be repeated")
    arguments = parser.parse_args()
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[:2])
    time_workload("segment", arguments.site, is_contended=False)  # fills the file and numba caches
    print("| Workload | Idle, s | Beside one busy process, s | Ratio |\n|---|---|---|---|")
    for name in arguments.workload or WORKLOADS:
        idle_seconds = time_workload(name, arguments.site, is_contended=False)
        busy_seconds = time_workload(name, arguments.site, is_contended=True)
        ratio = busy_seconds / idle_seconds
        print(f"| {name} | {idle_seconds:.1f} | {busy_seconds:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Many lab processes with dummy training on one server: time and the server's memory by round.

    python benchmarks/federation_scale.py [--labs 32] [--rounds 20] [--standard] [--unmasked]

The model has the starter's half width (6.6 MB), or with --standard Cellpose's (26 MB).
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from federation_dummy import check_processes, create_random_model, start_labs

from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS


def measure_rounds(server, labs, rounds):
    """Yield each round's seconds and the server's highest resident memory in MB."""
    process = psutil.Process(server.process.pid)
    for number in range(rounds + 1):
        start_time = time.perf_counter()
        peak = 0
        while (f"Round {number + 1} of" if number < rounds else "Finished") not in server.read_log():
            check_processes(server, labs)
            peak = max(peak, process.memory_info().rss / 1e6)
            time.sleep(0.05)
        if number:
            yield time.perf_counter() - start_time, peak


def main(labs, rounds, standard, unmasked):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory = Path(name)
        create_random_model(STANDARD_WIDTHS if standard else (16, 32, 64, 128)).write_file(
            directory / "model"
        )
        arguments = ["--port", 0, "--model", directory / "model", "--rounds", rounds, "--min-labs", labs]
        (directory / "plan.toml").write_text(f"secure_aggregation = {str(not unmasked).lower()}")
        arguments += ["--plan", directory / "plan.toml"]
        server = stack.enter_context(ServerProcess(directory / "state", *arguments, log=directory / "log"))
        lab_processes = start_labs(stack, server, directory, labs)
        measured = []
        for number, (seconds, peak) in enumerate(measure_rounds(server, lab_processes, rounds), 1):
            print(f"round {number:>3}  {seconds:5.1f} s  {peak:5.0f} MB", flush=True)
            measured.append((seconds, peak))
        counts = {
            len(record.labs) for record in RoundHistory(server.state_directory.rounds_directory).rounds[1:]
        }
    times, peaks = zip(*measured, strict=True)
    window = max(rounds // 4, 1)
    early = median(peaks[1 : window + 1])
    late = median(peaks[-window:])
    print(f"{rounds} rounds with {'/'.join(map(str, counts))} updates each; median {median(times):.1f} s.")
    print(f"Memory: {early:.0f} MB in rounds 2 to {window + 1}, {late:.0f} MB in the last {window}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--labs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--standard", action="store_true")
    parser.add_argument("--unmasked", action="store_true", help="without secure aggregation")
    main(**vars(parser.parse_args()))

"""What secure aggregation costs, in CPU time on one thread.

    OMP_NUM_THREADS=1 python benchmarks/secure_aggregation.py SITES [cost] [accuracy]

SITES holds a directory for each site, each with train/ and test/ in Cellpose's layout.

cost      Four labs train one default round of the generalist. Their updates then pass through the real round
          loop, unmasked and masked, as those of 4 and of 32 labs. Labs work in parallel, so a round takes the
          time of one lab plus the server's. The network is not included. Flower's SecAgg+ functions mask and
          unmask one of these updates with as many neighbours; their key exchange is not counted.
accuracy  AP50 after a federation of the same four labs, unmasked and masked, from --model.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from federation_accuracy import GOOD_LABS, IMAGES_PER_LAB, UnscoredTrainer, print_scores
from sites import print_header, print_row

from napari_fedcell.federation.client.trainer import ClientTrainer
from napari_fedcell.federation.local import FailFastObserver, InProcessTransport, run_local_federation
from napari_fedcell.federation.privacy.secure_sum import count_neighbours
from napari_fedcell.federation.protocol.messages import MessageKind
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import ModelUpdate
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.round_loop import RoundLoop
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.utils.progress import ignore_progress

# The defaults of Flower's SecAggPlusWorkflow.
FLOWER_CLIPPING_RANGE = 8.0
FLOWER_QUANTISATION_RANGE = 2**22
FLOWER_MODULUS = 2**32


class ReplayTrainer(ClientTrainer):
    def __init__(self, result):
        super().__init__(create_objective=None, sample_count=IMAGES_PER_LAB)
        self.result = result

    def train_round(self, *arguments):
        return self.result


@dataclass(frozen=True)
class AggregationCost:
    lab_seconds: float
    server_seconds: float
    uploaded_bytes: int

    @property
    def seconds(self):
        return self.lab_seconds + self.server_seconds


class MeasuringTransport(InProcessTransport):
    """Sums the labs' time and bytes by the kind of message."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seconds = Counter()
        self.uploaded_bytes = 0

    def _create_reply(self, name, message):
        start_time = time.process_time()
        reply = super()._create_reply(name, message)
        self.seconds[message.config.kind] += time.process_time() - start_time
        self.uploaded_bytes += len(reply.update_bytes) + len(reply.metrics.model_dump_json())
        return reply


def record_durations(function, durations):
    def call_function(*arguments):
        start_time = time.process_time()
        result = function(*arguments)
        durations.append(time.process_time() - start_time)
        return result

    return call_function


def train_labs(model, images):
    """Return each lab's result of the first round, and the mean time of that round's steps."""
    plan = FederationPlan(local_seconds=3600)  # a busy machine must not shorten the round
    results = []
    durations = []
    for lab_images in images.values():
        trainer = UnscoredTrainer(lab_images)
        trainer.get_trainer(model, plan)
        start_time = time.process_time()
        results.append(trainer.train_round(model, plan, 1, 1.0, ignore_progress))
        durations.append(time.process_time() - start_time)
    return results, min(fmean(durations), FederationPlan().local_seconds)


def measure_round(model, results, lab_count, is_masked):
    """Return the `AggregationCost`, the seconds of the round's other work, and the model's change."""
    trainers = {f"lab {index}": ReplayTrainer(results[index % len(results)]) for index in range(lab_count)}
    plan = FederationPlan(rounds=1, standing=False, secure_aggregation=is_masked)
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        round_loop = RoundLoop(plan, ServerLimits(), RoundHistory.create(Path(directory), model))
        aggregator = round_loop.aggregator
        aggregator.validate_reply = record_durations(aggregator.validate_reply, durations)
        aggregator.aggregate_replies = record_durations(aggregator.aggregate_replies, durations)
        transport = MeasuringTransport(round_loop, trainers)
        start_time = time.process_time()
        weights = round_loop.run(transport, FailFastObserver()).weights
        total_seconds = time.process_time() - start_time
    masking_seconds = transport.seconds.pop(MessageKind.AGGREGATE, 0)
    cost = AggregationCost(
        masking_seconds / lab_count, sum(durations) - masking_seconds, transport.uploaded_bytes // lab_count
    )
    other_server_seconds = total_seconds - sum(durations) - transport.seconds.total()
    other_seconds = other_server_seconds + transport.seconds.total() / lab_count
    return cost, other_seconds, ModelUpdate.from_weights(model.weights, weights, "float32").codes


def measure_flower(vector, lab_count):
    """The `AggregationCost` of SecAgg+ without dropouts."""
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    from flwr.common import bytes_to_ndarray, ndarray_to_bytes
    from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
    from flwr.common.secure_aggregation.quantization import dequantize, quantize
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    def generate_mask():
        return pseudo_rand_gen(os.urandom(32), FLOWER_MODULUS, [vector.shape])

    start_time = time.process_time()
    weighted = arithmetic.parameters_multiply([vector], 1 / lab_count)
    masked = quantize(weighted, FLOWER_CLIPPING_RANGE, FLOWER_QUANTISATION_RANGE)
    for _ in range(count_neighbours(lab_count, FederationPlan().min_labs) + 1):
        masked = arithmetic.parameters_addition(masked, generate_mask())
    upload = ndarray_to_bytes(arithmetic.parameters_mod(masked, FLOWER_MODULUS)[0])
    lab_seconds = time.process_time() - start_time

    start_time = time.process_time()
    total = [bytes_to_ndarray(upload)]
    for _ in range(lab_count - 1):
        total = arithmetic.parameters_addition(total, [bytes_to_ndarray(upload)])
    for _ in range(lab_count):
        total = arithmetic.parameters_subtraction(total, generate_mask())
    total = arithmetic.parameters_mod(total, FLOWER_MODULUS)
    dequantize(total, FLOWER_CLIPPING_RANGE, FLOWER_QUANTISATION_RANGE)
    return AggregationCost(lab_seconds, time.process_time() - start_time, len(upload))


def print_costs(images):
    model = load_model("generalist")
    results, training_seconds = train_labs(model, images)
    vector = ModelUpdate.from_weights(model.weights, results[0].weights, "float32").codes.ravel()
    print(f"{vector.size:,} parameters. A lab trains for {training_seconds:.1f} s a round.")
    measure_round(model, results, len(results), is_masked=True)  # warms up
    summaries = []
    print_header("Labs", "Aggregation", "Lab (s)", "Server (s)", "Upload (MB)")
    for lab_count in (4, 32):
        plain, other_seconds, plain_deltas = measure_round(model, results, lab_count, is_masked=False)
        masked, _, masked_deltas = measure_round(model, results, lab_count, is_masked=True)
        flower = measure_flower(vector, lab_count)
        for title, cost in {"plain": plain, "masked": masked, "Flower": flower}.items():
            print_row(lab_count, title, cost.lab_seconds, cost.server_seconds, cost.uploaded_bytes / 1e6)
        overhead_seconds = masked.seconds - plain.seconds
        untrained_seconds = other_seconds + plain.seconds
        error = np.linalg.norm(masked_deltas - plain_deltas) / np.linalg.norm(plain_deltas)
        summaries += [
            f"\n{lab_count} labs, masked against plain:",
            f"  round time x {1 + overhead_seconds / (training_seconds + untrained_seconds):.2f}, "
            f"or x {1 + overhead_seconds / untrained_seconds:.2f} without training",
            f"  upload x {masked.uploaded_bytes / plain.uploaded_bytes:.3f}",
            f"  overhead {overhead_seconds:+.2f} s, Flower's {flower.seconds - plain.seconds:+.2f} s",
            f"  Flower's whole aggregation takes {flower.seconds / masked.seconds:.1f} times as long",
            f"  the server's step differs by {error:.1%} of its norm",
        ]
    print(*summaries, sep="\n")


def print_accuracy(images, sites, model, rounds):
    test_sets = {site: load_labelled_images(sites / site / "test") for site in images}
    print(f"\n{rounds} rounds of one epoch. AP50 on {', '.join(images)}")
    print_scores("before", model, test_sets)
    for title, is_masked in {"plain": False, "masked": True}.items():
        trainers = {site: UnscoredTrainer(lab_images) for site, lab_images in images.items()}
        plan = FederationPlan(rounds=rounds, local_epochs=1, secure_aggregation=is_masked)
        with tempfile.TemporaryDirectory() as directory:
            history = run_local_federation(model, trainers, Path(directory), plan)
            print_scores(title, history.load_model(rounds), test_sets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sites", type=Path)
    parser.add_argument("parts", nargs="*", default=["cost", "accuracy"])
    parser.add_argument("--model", default="starter", help="for accuracy; default: starter")
    parser.add_argument("--rounds", type=int, default=6, help="for accuracy; default: 6")
    arguments = parser.parse_args()
    lab_images = {
        site: load_labelled_images(arguments.sites / site / "train")[:IMAGES_PER_LAB] for site in GOOD_LABS
    }
    if "cost" in arguments.parts:
        print_costs(lab_images)
    if "accuracy" in arguments.parts:
        print_accuracy(lab_images, arguments.sites, load_model(arguments.model), arguments.rounds)

"""A real lab with real training, against a server in this process that records every request."""

import getpass
import pickle
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import tifffile
from federation_harness import FederationHarness, create_tiny_model, read_json_lines, wait_until
from federation_stub_lab import RandomStubTrainer, StubTrainer
from scipy.signal import correlate

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.client import run_client
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_transmission_log
from napari_fedcell.federation.privacy.fixed_point import FixedPointCodec
from napari_fedcell.federation.protocol.messages import RoundConfig
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.secure_messages import KeysRequest
from napari_fedcell.federation.protocol.updates import ModelUpdate
from napari_fedcell.federation.server import client_manager, serving
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.federation.transport import flower_apps
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.utils.progress import ignore_progress

pytestmark = pytest.mark.slow


class ConsentingFrontend:
    def request_consent(self, consent_form):
        return True

    def show_status(self, status):
        pass


class RecordingServer:
    """A server in a thread. `requests` has the path of each, and every byte of its head and body."""

    def __init__(self, directory, monkeypatch):
        self.state = StateDirectory(directory / "state")
        self.requests = []
        original_init = serving.Gateway.__init__
        create_tiny_model().write_file(directory / "start")

        def initialise_gateway(gateway, coordinator):
            original_init(gateway, coordinator)
            gateway.app = self._wrap_app(gateway.app)

        monkeypatch.setattr(serving.Gateway, "__init__", initialise_gateway)

    def _wrap_app(self, app):
        async def record_request(scope, receive, send):
            async def record_body():
                message = await receive()
                content.extend(message.get("body", b""))
                return message

            content = bytearray()
            if scope["type"] == "http":
                content += (
                    scope["raw_path"] + scope["query_string"] + b"".join(map(b" ".join, scope["headers"]))
                )
                self.requests.append((scope["path"], content))
            await app(scope, record_body, send)

        return record_request

    @contextmanager
    def run_server(self, **plan):
        options = serving.ServeOptions(port=0, model=str(self.state.path.parent / "start"), plan_changes=plan)
        messages = []
        stop_event = threading.Event()
        thread = threading.Thread(
            target=serving.run_server, args=(self.state.path, options, messages.append, stop_event)
        )
        thread.start()
        try:
            wait_until(lambda: messages)
            yield ClientRegistry(self.state).create_invite("lab")
        finally:
            stop_event.set()
            thread.join()


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    return RecordingServer(tmp_path, monkeypatch)


def test_requests_contain_no_pixels_names_paths_or_errors(recorder, tmp_path, monkeypatch):
    data = tmp_path / "confidential-study"
    data.mkdir()
    images = [generate_cells(seed, shape=(96, 96), count=1) for seed in range(3)]
    for index, (image, labels) in enumerate(images):
        tifffile.imwrite(data / f"patient-4711-{index}.tif", image)
        tifffile.imwrite(data / f"patient-4711-{index}_masks.tif", labels)
    original_loss = CellObjective.compute_loss
    original_train = DatasetTrainer.train_round

    def diverge_in_round_two(trainer, model, plan, number, *rest):
        factors = iter([1.0, float("nan")] if number == 2 else [])
        monkeypatch.setattr(
            CellObjective, "compute_loss", lambda *arguments: original_loss(*arguments) * next(factors, 1.0)
        )
        return original_train(trainer, model, plan, number, *rest)

    monkeypatch.setattr(DatasetTrainer, "train_round", diverge_in_round_two)
    with (
        recorder.run_server(rounds=2, min_labs=1, local_epochs=1) as invite,
        pytest.raises(FedcellError) as failure,
    ):
        run_client(ClientOptions(data=data, invite=invite), ConsentingFrontend(), threading.Event())

    # The NaN at step 2 stopped the lab, and round 1, with all three one-cell images, is still the last.
    assert "Training diverged" in str(failure.value)
    history = RoundHistory(recorder.state.rounds_directory)
    assert (history.last_round.number, history.last_round.labs["lab"].samples) == (1, 3)

    sent = b"".join(content for _, content in recorder.requests)
    texts = ["confidential", "patient", "-4711", ".tif", tmp_path.name, "diverged", "Error", "Traceback"]
    texts += [name for name in (getpass.getuser(), socket.gethostname()) if len(name) > 6]
    assert [text for text in texts if text.encode() in sent] == []
    rows = [row[:16] for image, _ in images for row in image if len(set(row[:16])) > 5]
    assert len(rows) > 100
    assert not any(
        row.astype(dtype).tobytes() in sent for row in rows for dtype in (np.uint8, np.uint16, np.float32)
    )
    # No other encoding can contain them either: one request carries the update, and the rest are small.
    sent_lines = read_json_lines(get_transmission_log().path)
    update_size = max(line.get("byte_count", 0) for line in sent_lines)
    sizes = sorted(len(content) for _, content in recorder.requests)
    assert sizes[-2] < 2000
    assert 0 < sizes[-1] - update_size < 2000
    logged = [line for line in sent_lines if line["event"] == "update"]
    assert [(line["round"], line["samples"], line["weight_change_bytes"]) for line in logged] == [(1, 3, 0)]


def find_max_correlation(content, values):
    """The largest absolute correlation of `values` with the 8- or 16-bit integers at any offset.

    It compares differences of adjacent values. A step in the mean, as from headers to data, matches any step.
    """
    template = np.diff(values.ravel().astype(float))
    template /= np.linalg.norm(template)
    views = [np.frombuffer(content, np.int8)]
    views += [np.frombuffer(content, np.int16, (len(content) - 1) // 2, offset) for offset in (0, 1)]
    correlations = []
    for view in views:
        signal = np.diff(view.astype(float))
        window_norms = np.sqrt(correlate(signal**2, np.ones(len(template))).clip(1))
        correlations.append(abs(correlate(signal, template) / window_norms).max())
    return max(correlations)


@pytest.mark.process
def test_nothing_that_the_server_receives_correlates_with_an_update(recorder, tmp_path):
    plan = FederationPlan(rounds=1, tuning=0)
    with recorder.run_server(rounds=1, tuning=0), closing(FederationHarness(tmp_path)) as federation:
        labs = [federation.add_client(seed).write_control_file("seed", seed).start() for seed in "012"]
        assert [lab.wait_for_exit() for lab in labs] == [0, 0, 0]
    recording = b"".join(content for _, content in recorder.requests)

    model = create_tiny_model()
    config = RoundConfig(kind="train", round=1, plan=plan.compute_digest(""), model=model.digest)
    updates = [RandomStubTrainer(seed).compute_update(model, config, plan)[0] for seed in range(3)]
    row_scales = np.mean([update.decode_sensitivities(slice(None)).max(1) for update in updates], 0) * 2**31
    request = KeysRequest(
        summand="update",
        client_keys=list("012"),
        sample_counts=[],
        max_delta=max(update.compute_max_delta() for update in updates),
        row_scales=row_scales.astype("<u4").tobytes(),
    )
    trained_weights = RoundHistory(recorder.state.rounds_directory).load_model(1).weights
    step = ModelUpdate.from_weights(model.weights, trained_weights, "float32").codes
    for index, update in enumerate(updates):
        deltas = update.decode_deltas(slice(None))
        vector = FixedPointCodec(plan, model.weights, request).encode_update(update, index, 0)
        assert np.corrcoef(step.ravel(), deltas.ravel())[0, 1] > 0.2  # so this is what the lab has sent
        for values, unmasked in [(deltas, vector[2]), (vector[3].view(np.int16), vector[3])]:
            threshold = 10 / np.sqrt(values.size)  # noise reaches about 6 / sqrt(size) at some offset
            assert find_max_correlation(unmasked.tobytes(), values) > 2 * threshold
            assert find_max_correlation(recording, values) < threshold


class _Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_code_that_a_server_offers_is_neither_fetched_nor_run(recorder, tmp_path, monkeypatch):
    from flwr.app import ConfigRecord, RecordDict
    from flwr.supercore.fab import Fab

    marker = tmp_path / "ran"
    original_init = client_manager.SuperLink.__init__
    code = f"open({str(marker)!r}, 'w')"

    def offer_app(superlink):
        original_init(superlink)
        superlink.state.run_ids[superlink.run.run_id].run.fab_hash = superlink.state.store_fab(
            Fab("", code.encode(), {})
        )

    content = {
        "header": ConfigRecord({"json": code}),
        "piece-0": ConfigRecord({"start": 0, "bytes": pickle.dumps(_Payload(marker))}),
    }
    monkeypatch.setattr(client_manager.SuperLink, "__init__", offer_app)
    monkeypatch.setattr(flower_apps, "pack_records", lambda *_: RecordDict(content))
    with recorder.run_server(min_labs=1) as invite, pytest.raises(FedcellError, match="invalid message"):
        run_client(
            ClientOptions(data=tmp_path, invite=invite),
            ConsentingFrontend(),
            threading.Event(),
            lambda *_: StubTrainer(0),
        )

    assert not marker.exists()
    assert {path for path, _ in recorder.requests} == {
        "/enrol",
        "/check-in",
        "/v1/fleet/pull-messages",
        "/v1/fleet/pull-object",
    }


def test_a_lab_with_mismatched_masks_reports_a_low_fit():
    samples = [generate_cells(seed, shape=(128, 128)) for seed in range(4)]

    def compute_fit(offset):
        images = [
            LabelledImage(str(i), samples[i][0][None].astype(np.float32), samples[i - offset][1])
            for i in range(4)
        ]
        return (
            DatasetTrainer(split_labelled_images(images))
            .train_round(load_model("starter"), FederationPlan(local_epochs=1), 1, 1.0, ignore_progress)
            .label_fit
        )

    assert compute_fit(1) < 0.2
    assert compute_fit(0) > 0.6

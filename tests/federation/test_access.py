"""Enrolment, authentication and the gateway's limits."""

import os
import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from datetime import datetime, timedelta

import httpx
import psutil
import pytest

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client import connection
from napari_fedcell.federation.client.model_delivery import download_global_model
from napari_fedcell.federation.client.state import Membership
from napari_fedcell.federation.protocol import keys
from napari_fedcell.federation.protocol.invites import Invite
from napari_fedcell.federation.protocol.messages import PROTOCOL_HEADER, PROTOCOL_VERSION
from napari_fedcell.federation.server.certificates import issue_certificate

FLEET_PATHS = [
    f"/v1/fleet/{endpoint}" for endpoint in ("pull-messages", "pull-object", "push-messages", "push-object")
]


def create_http_client(federation, key=None):
    config = federation.state_directory.load_config()
    headers = {PROTOCOL_HEADER: PROTOCOL_VERSION} | (
        keys.create_signed_headers(keys.load_private_key(key)) if key else {}
    )
    ssl_context = ssl.create_default_context(cadata=config.authority)
    return httpx.Client(base_url=f"https://{config.address}", verify=ssl_context, headers=headers, timeout=60)


def enrol_client(federation, name):
    download_global_model(federation.create_invite(name))
    return Membership.load_or_create().key


def test_an_invite_enrols_one_lab(idle_federation, fedcell, tmp_path):
    printed = fedcell("invite", idle_federation.state_directory.path, "Zoë's lab").stdout
    assert len(printed.split()) == 1
    wrapped = [printed[start : start + 70] for start in range(0, len(printed), 70)]
    assert "'global-round-0'" in fedcell("pull", *wrapped).stdout
    assert (
        download_global_model().digest
        == download_global_model(printed).digest
        == idle_federation.initial_model.digest
    )

    second = fedcell("pull", printed, FEDCELL_HOME=str(tmp_path))
    assert second.returncode == 1
    assert "already been used" in second.stderr
    with pytest.raises(FedcellError, match="already enrolled"):
        idle_federation.create_invite("ZOË'S  LAB")


def test_expired_and_replaced_invites_are_reported(idle_federation):
    with pytest.raises(FedcellError, match="has expired"):
        download_global_model(expired := idle_federation.create_invite("dawdler", days=1e-9))
    idle_federation.create_invite("dawdler")
    with pytest.raises(FedcellError, match="a newer one may have replaced it"):
        download_global_model(expired)


def test_enrolment_recovers_from_a_lost_response(idle_federation, monkeypatch):
    invite = idle_federation.create_invite("unlucky")
    original_method = connection.ServerConnection._present_invite

    def drop_response(self, *, accept):
        offer = original_method(self, accept=accept)
        if accept:
            raise connection.ServerUnavailableError("lost")
        return offer

    with monkeypatch.context() as patch, pytest.raises(FedcellError, match="lost"):
        patch.setattr(connection.ServerConnection, "_present_invite", drop_response)
        download_global_model(invite)
    assert download_global_model(invite).digest == idle_federation.initial_model.digest


def test_an_unreachable_server_does_not_consume_the_invite(federation):
    invite = federation.start_server().create_invite("lab")
    federation.server.close()
    with pytest.raises(FedcellError, match="Cannot reach the server"):
        download_global_model(invite)
    federation.start_server()
    assert download_global_model(invite).digest == federation.initial_model.digest


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_secrets_are_readable_by_their_owner_only(idle_federation):
    enrol_client(idle_federation, "careful")
    state = idle_federation.state_directory
    secrets = [
        Membership.load_or_create().path,
        state.config_path,
        state.path / "labs.json",
        *state.keys_directory.glob("*.key"),
    ]
    assert [path.stat().st_mode & 0o077 for path in secrets] == [0] * 5
    assert Membership.load_or_create().invite.token not in (state.path / "labs.json").read_text()


def test_revoking_ends_training_and_downloads_at_once(federation, fedcell):
    federation.start_server(rounds=1, min_labs=2)
    retained = federation.add_client("kept", 0.01).write_control_file("hold-1").start()
    revoked = federation.add_client("revoked", 0.03).start()
    federation.wait_until(
        lambda: revoked.read_log().endswith("Waiting for the other labs.\n") and revoked.get_started_rounds()
    )
    assert fedcell("labs", federation.state_directory.path, "--revoke", "Revoked").returncode == 0

    assert "revoked this lab's access" in fedcell("pull", FEDCELL_HOME=str(revoked.home)).stderr
    assert revoked.wait_for_exit() == 1
    retained.remove_control_file("hold-1")
    assert federation.add_client("new", 0.01).start().wait_for_exit() == 0
    assert federation.load_history().last_round.left_out == {"revoked": "revoked"}
    assert federation.compute_weight_shift() == pytest.approx(0.01, rel=0.01)
    assert [line["lab"] for line in federation.read_audit_events("revoked")] == ["revoked"]


@pytest.mark.parametrize("key", [None, keys.generate_private_key()], ids=["unsigned", "not enrolled"])
def test_only_health_and_enrolment_answer_without_credentials(idle_federation, key):
    with create_http_client(idle_federation, key) as anonymous_client:
        assert anonymous_client.get("/health").text == "ok"
        responses = [
            anonymous_client.get(path) for path in ("/offer", "/model", "/status", "/status.json?token=é")
        ]
        responses += [anonymous_client.post(path) for path in ("/check-in", *FLEET_PATHS)]
    assert {response.status_code for response in responses} == {401}


def test_a_public_key_alone_is_no_credential(idle_federation):
    public = keys.encode_public_key(keys.load_private_key(enrol_client(idle_federation, "imitated")))
    with create_http_client(idle_federation, keys.generate_private_key()) as http_client:
        assert http_client.get("/model", headers={keys.PUBLIC_KEY_HEADER: public}).status_code == 401


def test_other_flower_routes_are_not_exposed(idle_federation):
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

    paths = {path for _, path in PROTOBUF_REQUEST_TYPES} - set(FLEET_PATHS)
    assert {"/v1/control/start-run", "/v1/fleet/get-fab", "/v1/runtime/acquire-task"} <= paths
    paths |= {"/docs", "/openapi.json", "/v1/fleet/%2e%2e/control/start-run"}
    with create_http_client(idle_federation, enrol_client(idle_federation, "curious")) as lab:
        assert {lab.post(path).status_code for path in paths} == {404}

    server = psutil.Process(idle_federation.server.process.pid)
    sockets = [
        connection_info
        for process in (server, *server.children(True))
        for connection_info in process.net_connections()
    ]
    listening = {
        tuple(connection_info.laddr)
        for connection_info in sockets
        if connection_info.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", idle_federation.state_directory.load_config().port)}


def test_limits_of_size_and_rate_are_stated_and_enforced(federation):
    federation.start_server(min_labs=1, limits={"max_request_mb": 1, "requests_per_second": 10})
    lab = federation.add_client("a").write_control_file("hold-1").start()
    federation.wait_until(lab.get_started_rounds)
    lab.kill()
    key = Membership.read_json(next(lab.home.glob("federation/membership-*"))).key
    with (
        create_http_client(federation, key) as enrolled_client,
        create_http_client(federation) as anonymous_client,
    ):
        assert enrolled_client.get("/offer").json()["limits"]["max_request_mb"] == 1
        oversized_response = enrolled_client.post(FLEET_PATHS[-1], content=bytes(5_000_000))
        assert oversized_response.status_code == 413
        assert "5,000,000" in oversized_response.text
        assert "1,000,000" in oversized_response.text
        assert enrolled_client.post("/check-in", content=iter([bytes(10_000)] * 10)).status_code == 413

        assert any(anonymous_client.get("/health").status_code == 429 for _ in range(5000))
        assert enrolled_client.get("/offer").status_code == 200
        rejections = (
            response.text for _ in range(50) if (response := enrolled_client.get("/model")).status_code == 429
        )
        assert "10 a second" in next(rejections)


@pytest.mark.parametrize(
    ("minutes", "expected_message"),
    [(1, None), (-1, None), (60, "60 minutes ahead"), (-10, "10 minutes behind")],
)
def test_clock_skew_is_tolerated_or_reported(idle_federation, monkeypatch, minutes, expected_message):
    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=minutes)

    monkeypatch.setattr(keys, "datetime", Clock)
    invite = idle_federation.create_invite(f"clock {minutes}")
    if expected_message is None:
        assert download_global_model(invite).digest == idle_federation.initial_model.digest
    else:
        with pytest.raises(FedcellError, match=f"clock is {expected_message}"):
            download_global_model(invite)


def test_a_protocol_version_mismatch_is_reported(idle_federation, monkeypatch):
    monkeypatch.setattr(connection, "PROTOCOL_VERSION", "99")
    with pytest.raises(FedcellError, match=r"versions differ.*Install napari-fedcell \d"):
        download_global_model(idle_federation.create_invite("futurist"))


def test_a_server_with_another_certificate_is_not_trusted(idle_federation, tmp_path):
    invite = Invite.from_text(idle_federation.create_invite("wary"))
    invite.authority = issue_certificate(tmp_path, ["127.0.0.1"])
    with pytest.raises(FedcellError, match="not the server that this lab trusts"):
        download_global_model(invite.to_text())


class _Tunnel(socketserver.StreamRequestHandler):
    """A proxy that forwards every CONNECT to the test's server."""

    def handle(self):
        self.server.requests.add(self.rfile.readline().decode().rpartition(" ")[0])
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(self.server.target) as upstream, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@pytest.mark.parametrize("issuer", ["server", "institution"])
def test_a_round_runs_through_a_proxy(federation, tmp_path, issuer):
    options = []
    environment = {"no_proxy": "", "NO_PROXY": ""}
    if issuer != "server":
        issue_certificate(issued := tmp_path / "institution", ["fedcell.test"])
        options = ["--certificate", issued / "server.pem", "--certificate-key", issued / "server.key"]
        environment["SSL_CERT_FILE"] = str(issued / "authority.pem")
    federation.start_server("--public-address", "fedcell.test:443", *options, rounds=1, min_labs=1)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Tunnel) as proxy:
        proxy.daemon_threads = True
        proxy.requests = set()
        proxy.target = ("127.0.0.1", federation.state_directory.load_config().port)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        lab = federation.add_client("a").start(HTTPS_PROXY=address, https_proxy=address, **environment)
        exit_status = lab.wait_for_exit()
        proxy.shutdown()

    assert exit_status == 0, lab.read_log()
    assert proxy.requests == {"CONNECT fedcell.test:443"}
    assert (Invite.from_text(lab.invite).authority is None) == (issuer != "server")
    assert federation.get_status().running

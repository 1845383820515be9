"""The hash chain of the audit log."""

import json

import pytest

from napari_fedcell.federation.privacy.audit_log import AuditLog

UNCHAINED_LINE = (
    b'{"format_version": 1, "time": "2026-01-01T00:00:00+00:00", "event": "invited", "lab": "a"}\n'
)


@pytest.fixture
def log(tmp_path):
    """Two lines of release 0.1.0, and three chained ones."""
    log = AuditLog(tmp_path / "audit.jsonl")
    log.path.write_bytes(2 * UNCHAINED_LINE)
    assert log.verify_chain().unchained_count == 2
    for number in range(3):
        log.append_event("round", round=number, lab='", "hash": "' + 64 * "0")
    return log


def test_a_log_of_release_0_1_0_continues_unchanged(log):
    verification = log.verify_chain()

    assert log.path.read_bytes().startswith(2 * UNCHAINED_LINE)
    assert (verification.line_count, verification.unchained_count, verification.broken_line) == (5, 0, None)
    assert list(log.read_entries())[-1]["hash"] == verification.last_hash


@pytest.mark.parametrize("index", range(5))
def test_editing_any_line_breaks_the_chain(log, index):
    lines = log.path.read_bytes().splitlines(keepends=True)
    lines[index] = lines[index].replace(b'"lab"', b'"Lab"')
    log.path.write_bytes(b"".join(lines))
    log.append_event("started")

    assert log.verify_chain().broken_line == max(index + 1, 3)


@pytest.mark.parametrize("order", [(1, 2, 3, 4), (0, 1, 2, 4), (0, 1, 2, 4, 3), (0, 1, 2, 0, 3, 4)])
def test_removing_moving_or_inserting_a_line_breaks_the_chain(log, order):
    lines = log.path.read_bytes().splitlines(keepends=True)
    log.path.write_bytes(b"".join(lines[index] for index in order))

    assert log.verify_chain().broken_line


@pytest.mark.parametrize("lost_bytes", [1, 30, 120])
def test_a_line_truncated_by_a_power_failure_loses_no_later_entry(log, lost_bytes):
    log.path.write_bytes(log.path.read_bytes()[:-lost_bytes])
    log.append_event("started")

    assert log.verify_chain().broken_line is None
    assert list(log.read_entries())[-1]["event"] == "started"


def test_status_verifies_the_log(federation, fedcell):
    federation.start_server().create_invite("a")
    federation.server.close()
    state = federation.state_directory
    assert "lines verified" in fedcell("status", state.path).stdout

    state.audit_log.path.write_text(state.audit_log.path.read_text().replace('"lab": "a"', '"lab": "b"'))
    result = fedcell("status", state.path, "--json")

    assert result.returncode == 1
    assert f"{state.audit_log.path} was changed" in result.stderr
    assert json.loads(result.stdout)["audit_log"]["broken_line"]

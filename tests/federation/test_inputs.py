"""Invites, plan files and options as users enter them."""

import socket
import subprocess
import sys
import textwrap
from datetime import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.protocol.invites import INVITE_PREFIX, Invite
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits, read_plan
from napari_fedcell.federation.server.client_registry import ClientRegistry

INVITE = Invite(address="fedcell.example.org:8443", authority=None, token="0123456789abcdef" * 2)
TEXT = INVITE.to_text()


@given(width=st.integers(5, 100), line_start=st.sampled_from(["", "> ", "\t", "\u200b"]), upper=st.booleans())
def test_an_invite_survives_email(width, line_start, upper):
    lines = [line_start + line for line in textwrap.wrap(TEXT.upper() if upper else TEXT, width)]
    assert Invite.from_text("Here is yours:\r\n“" + "\r\n".join(lines) + "”.\r\nBest wishes") == INVITE


@given(index=st.integers(len(INVITE_PREFIX), len(TEXT) - 3), damage=st.sampled_from(["cut", "drop", "swap"]))
def test_a_corrupted_invite_is_never_parsed_as_another(index, damage):
    rest = {"cut": "", "drop": TEXT[index + 1 :], "swap": "ab"[TEXT[index] == "a"] + TEXT[index + 1 :]}
    try:
        assert Invite.from_text(TEXT[:index] + rest[damage]) == INVITE
    except FedcellError as error:
        assert "Copy all of it again" in str(error)


def test_other_text_is_not_an_invite(fedcell):
    assert "not an invite" in fedcell("pull", "https://example.org").stderr
    assert "in no federation yet" in fedcell("pull").stderr


def test_a_plan_saved_by_notepad_is_read(tmp_path):
    text = 'rounds = 3\r\n[strategy]\r\nname = "FedYogi"\r\nrate = 0.02\r\n[limits]\r\nkeep_models = 4\r\n'
    (tmp_path / "plan.toml").write_text(text, encoding="utf-8-sig", newline="")
    plan, limits = read_plan(tmp_path / "plan.toml")
    assert (plan.rounds, plan.strategy.name, plan.strategy.rate, limits.keep_models) == (
        3,
        "fedyogi",
        0.02,
        4,
    )


def test_a_new_plan_changes_only_what_it_states(tmp_path):
    (tmp_path / "plan.toml").write_text("rounds = 30")
    base = FederationPlan(rounds=3, min_labs=4), ServerLimits(keep_models=50)
    assert read_plan(tmp_path / "plan.toml", base) == (FederationPlan(rounds=30, min_labs=4), base[1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("round = 3", "round: there is no such setting"),
        ("Rounds = 3", "lower_case"),
        ("learning_rate = 0,01", "line 1.*decimal points"),
        ("freeze_statistics = True", "lower case"),
        ("rounds = 0", "rounds: Input should be greater"),
        ("learning_rate = nan", "learning_rate"),
        ('strategy = "krum"', "trimmed-mean"),
        ('strategy = {name = "fedavg", momentum = 0.5}', "momentum"),
        ("rounds: 3", "not TOML"),
        ("a = " + "[" * 5000, "not TOML"),
        ("#" * 200_000, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_plan_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(FedcellError, match=rf"plan\.toml.*{cause}"):
        read_plan(tmp_path / "plan.toml")


@pytest.mark.parametrize("hours", ["19:00-07:00", "19-7", " 19.00 – 7.00 ", "19 to 7"])
def test_hours_may_span_midnight(hours):
    options = ClientOptions(data=".", hours=hours)
    assert [options.is_within_training_hours(time(hour)) for hour in (6, 7, 18, 19, 0)] == [
        True,
        False,
        False,
        True,
        True,
    ]


def test_unreadable_hours_are_refused():
    with pytest.raises(FedcellError, match="24-hour clock"):
        ClientOptions(data=".", hours="7pm-7am")


@pytest.mark.parametrize("name", ["", " ", "x" * 101, "bell\a", "turn\u202eround"])
def test_a_name_that_cannot_be_shown_is_refused(idle_federation, name):
    with pytest.raises(FedcellError, match="printable"):
        ClientRegistry(idle_federation.state_directory).create_invite(name)


def test_a_port_in_use_leaves_no_partial_state(fedcell, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = fedcell("serve", tmp_path, "--port", listener.getsockname()[1])
    assert result.returncode == 1
    assert "Cannot listen on 127.0.0.1" in result.stderr
    assert "not a server's state directory" in fedcell("invite", tmp_path, "lab").stderr


def test_a_state_directory_keeps_its_starting_model(federation, fedcell):
    federation.start_server().server.close()
    assert (
        "started from another model"
        in fedcell("serve", federation.state_directory.path, "--model", "starter").stderr
    )
    assert "The server is not running." in fedcell("status", federation.state_directory.path).stdout


@pytest.mark.process
@pytest.mark.process
def test_the_server_imports_neither_torch_nor_qt():
    code = "import sys, napari_fedcell.federation.server.serving; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "qtpy", "napari", "openvino"} & set(modules.split())


def test_a_loopback_invite_prints_a_warning(idle_federation, fedcell):
    result = fedcell("invite", idle_federation.state_directory.path, "Far away")
    assert Invite.from_text(result.stdout)
    assert "this computer only" in result.stderr

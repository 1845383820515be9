"""The terms on the consent sheet and the invite."""

import pytest

from napari_fedcell.federation.protocol.invites import Invite
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.terms import describe_exposure, describe_terms


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "the sum of at least 3 labs"),
        ({}, "There is no differential privacy"),
        ({"secure_aggregation": False}, "The server sees this lab's own update"),
        ({"min_labs": 1}, "The server sees this lab's own update"),
        ({"min_labs": 2}, "the other lab can derive this lab's update"),
        ({"privacy": {"epsilon": 3}}, "epsilon 3 and delta 1e-05"),
    ],
)
def test_the_exposure_follows_the_plan(fields, expected):
    assert expected in " ".join(describe_exposure(FederationPlan(**fields)))


def test_an_operators_text_cannot_add_lines():
    lines = describe_terms(FederationPlan(purpose="a\nWhat others can learn\x1b[2J"), ["b\nc"])

    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("name", ["operator", "contact", "purpose", "model_terms"])
def test_changed_terms_need_new_consent(name):
    assert FederationPlan(**{name: "x"}).compute_digest("") != FederationPlan().compute_digest("")


def test_the_invite_and_the_saved_sheet_state_the_terms_and_only_labs_that_agree(federation, fedcell):
    terms = {"--operator": "Core Unit", "--contact": "x@example.org", "--purpose": "Count nuclei"}
    terms["--model-terms"] = "Members only"
    federation.start_server(*(word for pair in terms.items() for word in pair), rounds=1, min_labs=2)
    named = federation.add_client("Named Lab").start("--yes", "--share-name")
    federation.wait_until(lambda: federation.read_audit_events("consent"))
    sheet_path = federation.directory / "consent.txt"
    unnamed = federation.add_client("Unnamed Lab").start("--yes", "--save-consent", sheet_path)
    assert (named.wait_for_exit(), unnamed.wait_for_exit()) == (0, 0)

    invite = fedcell("invite", federation.state_directory.path, "Third Lab")

    sheet = sheet_path.read_text(encoding="utf-8")
    for text in [*terms.values(), "named: Named Lab\n", "The server learns the sum"]:
        assert text in sheet
        assert text in invite.stderr
    assert "Signature: ___" in sheet
    assert Invite.from_text(invite.stdout).to_text() == invite.stdout.strip()
    assert "Disconnected" not in named.read_log()
    assert federation.get_client_states()["Named Lab"] == "finished"

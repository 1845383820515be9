"""The Federation panel's controller without a window, with a real server and a real lab process."""

from unittest.mock import create_autospec

import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.models.store import get_default_model_name, load_model
from napari_fedcell.widgets.federation.controller import FederationController, FederationView, PanelState


@pytest.fixture
def view():
    return create_autospec(FederationView, instance=True)


@pytest.fixture
def jobs():
    return SynchronousJobRunner()


def test_a_pulled_model_becomes_the_default_only_on_request(view, jobs, idle_federation):
    controller = FederationController(view, jobs)
    assert controller.load_membership() is None
    controller.pull_model(idle_federation.create_invite("pulling"), None)
    assert controller.can_use_model
    assert controller.load_membership().lab == "pulling"
    assert get_default_model_name() == "starter"
    controller.set_model_as_default()
    assert load_model().digest == idle_federation.initial_model.digest
    assert not controller.can_use_model


def test_the_lab_participates_only_between_consent_and_leaving(view, jobs, idle_federation, site):
    controller = FederationController(view, jobs)
    states = []

    def respond_to_state(state):
        states.append(state)
        if state == PanelState.AWAITING_CONSENT:
            controller.send_consent(True)
        elif state == PanelState.PARTICIPATING:
            controller.leave_federation()

    view.show_state.side_effect = respond_to_state
    controller.set_busy(True)
    controller.join_federation(ClientOptions(data=site, invite=idle_federation.create_invite("joining")))
    assert not jobs.has_failed, jobs.message
    assert states == [
        PanelState.CONNECTING,
        PanelState.AWAITING_CONSENT,
        PanelState.CONNECTING,
        PanelState.PARTICIPATING,
    ]
    assert "What leaves this computer" in view.show_consent_form.call_args.args[0]
    assert controller.process.process.poll() is not None


def test_pausing_is_shared_with_other_windows(view, jobs):
    controller = FederationController(view, jobs)
    controller.toggle_pause()
    assert FederationController(view, jobs).is_paused
    controller.toggle_pause()
    assert not controller.is_paused

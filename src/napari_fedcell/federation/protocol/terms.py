"""A plan's terms in plain sentences, for the consent sheet and the invite."""

from collections.abc import Sequence

from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.utils.text import sanitise_text


def describe_terms(plan: FederationPlan, named_labs: Sequence[str]) -> list[str]:
    statements = {
        "Operator": plan.operator,
        "Contact": plan.contact,
        "Purpose": plan.purpose,
        "Terms for the resulting model": plan.model_terms,
    }
    lines = [f"{title}: {sanitise_text(text) or 'not stated'}" for title, text in statements.items()]
    names = ", ".join(map(sanitise_text, named_labs)) or "none so far"
    return [*lines, f"Other labs that have agreed to be named: {names}"]


def describe_exposure(plan: FederationPlan) -> list[str]:
    """What the server can learn, what the other labs can, and what either reveals about the images."""
    return [_describe_server_view(plan), _describe_peer_view(plan), _describe_image_risk(plan)]


def _describe_server_view(plan: FederationPlan) -> str:
    if not plan.secure_aggregation:
        return "The server sees this lab's own update, because secure aggregation is switched off."
    if plan.min_labs == 1:
        return "The server sees this lab's own update in any round that counts no other lab."
    return (
        f"The server learns the sum of at least {plan.min_labs} labs' updates, and not this lab's own, "
        "as long as it follows the protocol and no lab helps it."
    )


def _describe_peer_view(plan: FederationPlan) -> str:
    if plan.min_labs <= 2:
        return (
            "The other labs get the model, and in a round of two the other lab can derive this lab's update."
        )
    return (
        "The other labs get the model, and can derive this lab's update only if all the others in a round "
        "work together."
    )


def _describe_image_risk(plan: FederationPlan) -> str:
    if plan.privacy:
        return (
            "This lab adds noise to its updates, which limits what anyone can learn from them about one "
            f"source image: differential privacy with epsilon {plan.privacy.epsilon:g} and delta "
            f"{plan.privacy.delta:g}."
        )
    return (
        "There is no differential privacy: updates and the model can still reveal something about the images."
    )

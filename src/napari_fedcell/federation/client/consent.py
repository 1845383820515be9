"""The consent form that a lab reads before it sends any data, and the digest that records its consent."""

import hashlib

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_privacy_ledger, get_transmission_log
from napari_fedcell.federation.protocol.messages import PlanOffer
from napari_fedcell.federation.protocol.plan import FederationPlan, PrivacySettings
from napari_fedcell.federation.protocol.terms import describe_exposure, describe_terms
from napari_fedcell.tasks.registry import get_task_name
from napari_fedcell.utils.text import format_count, format_duration, format_settings, sanitise_text

EXECUTION_FIELDS = (
    "invite",
    "share_name",
    "one_round",
    "stay",
    "threads",
    "hours",
    "max_hours",
    "device",
    "as_agreed",
)
"""The fields of `ClientOptions` that select no data. Consent is bound to every other field."""


class ConsentDeclinedError(FedcellError):
    def __init__(self, *, is_enrolled: bool) -> None:
        message = "The plan was not agreed to, so this lab does not train."
        super().__init__(message if is_enrolled else f"{message} The invite is still unused.")


def compute_consent_digest(offer: PlanOffer, options: ClientOptions, trainer: DatasetTrainer) -> str:
    """Identify what a lab consents to: the plan, the network, and every option that selects data."""
    selection = options.model_dump(exclude={"data", *EXECUTION_FIELDS}, exclude_defaults=True)
    # An annotation project selects the channels if `options` does not.
    loaded_channels = trainer.adapt_model_info(offer.model).channels
    return _hash_consent(offer, options, sorted(selection.items()), loaded_channels)


def is_consent_valid(
    stored_digest: str | None, offer: PlanOffer, options: ClientOptions, trainer: DatasetTrainer
) -> bool:
    """Whether `stored_digest` covers this plan and these data."""
    if stored_digest != _hash_consent(offer, options, options.channels):
        return stored_digest == compute_consent_digest(offer, options, trainer)
    # A digest of release 0.1.0 omits `axes`. Other axes give another sample count, which was logged.
    return options.axes is None or trainer.sample_count == _read_last_sample_count()


def _hash_consent(offer: PlanOffer, options: ClientOptions, *selection: object) -> str:
    fields = (offer.plan_digest, offer.model.settings, str(options.data.resolve()), *selection)
    return hashlib.sha256(ascii(fields).encode()).hexdigest()


def _read_last_sample_count() -> int | None:
    counts = [entry["samples"] for entry in get_transmission_log().read_entries() if entry.get("samples")]
    return counts[-1] if counts else None


def format_consent_form(
    offer: PlanOffer, address: str, trainer: DatasetTrainer, options: ClientOptions
) -> str:
    """Validate the offered network, time a training step, and return the form as plain text."""
    info = offer.model
    if get_task_name(info) != offer.plan.task:
        raise FedcellError(f"{address} offers a model for another task than its plan's, '{offer.plan.task}'.")
    if info.is_for_cells and not info.get_architecture().is_size_supported(info):
        raise FedcellError(
            f"{address} offers a network that this lab does not train: widths {info.widths[:8]}."
        )
    round_seconds = trainer.estimate_round_seconds(info, offer.plan)
    sections = {
        "The federation": describe_terms(offer.plan, offer.named_labs),
        "What others can learn": describe_exposure(offer.plan),
        "The plan": [*_describe_plan(offer, address), *_describe_workload(offer, options, round_seconds)],
        "What leaves this computer": _describe_disclosures(
            offer.plan, trainer.sample_count, options.share_name
        ),
        f"The images in {options.data}": trainer.describe_data(),
    }
    return "\n\n".join(
        "\n".join([title, *(f"- {line}" for line in lines)]) for title, lines in sections.items()
    )


def _describe_plan(offer: PlanOffer, address: str) -> list[str]:
    plan = offer.plan
    spec = plan.task_spec
    network = (
        offer.model.get_architecture().description if offer.model.is_for_cells else spec.network_description
    )
    lines = [
        f"Server: {address}, where this lab is '{sanitise_text(offer.lab)}'.",
        f"Task: {spec.purpose}. Model: '{sanitise_text(offer.model.name)}', {network}.",
    ]
    if offer.model.settings:
        lines.append(f"Its settings: {sanitise_text(format_settings(offer.model.settings))}.")
    lines.append(
        f"{format_count(plan.rounds, 'round')} of {plan.describe_local_work()}. "
        f"Rounds done so far: {offer.round}. A round waits for {format_count(plan.min_labs, 'lab')}. "
        f"Strategy: {plan.strategy.name}. Plan ID: {offer.plan_digest[:16]}."
    )
    return lines


def _describe_workload(offer: PlanOffer, options: ClientOptions, round_seconds: float) -> list[str]:
    plan = offer.plan
    remaining_rounds = max(plan.compute_cycle_end(offer.round + 1) - offer.round, 0)
    round_count = min(remaining_rounds, 1 if options.one_round else plan.rounds)
    lines = [
        f"This lab takes part in {format_count(round_count, 'round')}: "
        f"about {format_duration(round_seconds)} of training each on this computer, "
        f"{format_duration(round_count * round_seconds)} in all, plus waiting for other labs."
    ]
    if plan.tuning:
        lines.append("At the end, or when it leaves, it trains a model of its own, which stays here.")
    if plan.standing:
        participation = (
            "This lab stays for them" if options.stay else "This lab trains in those if it joins again"
        )
        lines.append(f"Whenever a lab has new labelled images, as many rounds follow. {participation}.")
    limits = []
    if options.threads:
        limits.append(f"on {format_count(options.threads, 'thread')}")
    if options.hours:
        limits.append(f"only at {options.hours}")
    if options.max_hours:
        limits.append(f"in the rounds for at most {options.max_hours:g} h")
    if limits:
        lines.append(f"It trains {', '.join(limits)}.")
    return lines


def _describe_disclosures(plan: FederationPlan, sample_count: int, shares_name: bool) -> list[str]:
    return [
        *(_describe_private_update(plan.privacy) if plan.privacy else _describe_update(plan, sample_count)),
        "A public key, the time, and whether the lab is ready. The server sees its network address.",
        f"The server {'may' if shares_name else 'is asked not to'} name this lab to the other labs.",
        "No images, masks, file names, paths or error messages.",
        f"All that is sent is listed in {get_transmission_log().path}",
    ]


def _describe_update(plan: FederationPlan, sample_count: int) -> list[str]:
    score_count = format_count(len(plan.task_spec.metric_names), "score")
    contents = ["the change of the model's weights"]
    if not plan.create_train_settings().freeze_statistics:
        contents.append("new normalisation statistics")
    if plan.strategy.needs_sensitivity:
        contents.append("the mean size of each group of weights' gradients")
    return [
        f"Each round, an update: {', and '.join(contents)}.",
        f"With it, for the server to read: the number of training images ({sample_count}), the update's "
        f"size, the training loss and fit, and {score_count} on the held-out cells.",
        "A code that shows only whether the training data have changed.",
    ]


def _describe_private_update(privacy: PrivacySettings) -> list[str]:
    return [
        "Each round, an update: the noisy change of the model's weights, and its size. No count, loss or "
        "score is sent.",
        f"{get_privacy_ledger().describe_budget(privacy)} The lab stops at the limit. The budget does not "
        "cover updates sent without differential privacy, or the model that the lab trains for itself.",
    ]

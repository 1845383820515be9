"""Validation of updates by their scalars, individually and against the other clients' updates."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from napari_fedcell.federation.protocol.codec import UpdateCodec
from napari_fedcell.federation.protocol.messages import ClientMetrics, ClientReply, RoundConfig
from napari_fedcell.federation.protocol.plan import ServerLimits
from napari_fedcell.federation.protocol.updates import (
    VALUES_PER_ROW,
    ModelUpdate,
    ParameterLayout,
    UpdateSummary,
)
from napari_fedcell.federation.server.exclusions import Exclusion, ExclusionCause, InvalidUpdateError

MAX_RMS_DELTA = 10.0  # weights are of the order of 0.1
MAX_SQUARED_GRADIENT_NORM = 1.5  # training clips the norm to 1


@dataclass(frozen=True)
class ValidatedReply:
    metrics: ClientMetrics
    summary: UpdateSummary


@dataclass(frozen=True)
class ValidatedUpdate(ValidatedReply):
    model_update: ModelUpdate


def validate_metrics(metrics: ClientMetrics, config: RoundConfig, limits: ServerLimits) -> None:
    if (metrics.round, metrics.model) != (config.round, config.model):
        raise InvalidUpdateError(ExclusionCause.STALE, "it was computed for another round or model")
    max_sample_count = min(limits.max_samples, config.max_samples or math.inf)
    if not 1 <= metrics.samples <= max_sample_count:
        detail = f"{metrics.samples:,} is not between 1 and {max_sample_count:,}"
        raise InvalidUpdateError(ExclusionCause.INVALID_SAMPLE_COUNT, detail)


def validate_summary(summary: UpdateSummary, layout: ParameterLayout) -> None:
    if summary.norm > MAX_RMS_DELTA * math.sqrt(layout.row_count * VALUES_PER_ROW):
        detail = f"the RMS change of the weights exceeds {MAX_RMS_DELTA:g}"
        raise InvalidUpdateError(ExclusionCause.NORM_TOO_LARGE, detail)
    if summary.max_delta > 2 * summary.norm:  # it would coarsen every lab's quantisation
        raise InvalidUpdateError(ExclusionCause.MALFORMED, "its largest delta exceeds its norm")
    if summary.has_negative_variance:
        raise InvalidUpdateError(ExclusionCause.INVALID_STATISTICS, "a variance is negative")
    if summary.squared_gradient_norm > MAX_SQUARED_GRADIENT_NORM:
        detail = f"the squared gradient norm exceeds {MAX_SQUARED_GRADIENT_NORM:g}"
        raise InvalidUpdateError(ExclusionCause.INVALID_SENSITIVITIES, detail)


def validate_update(reply: ClientReply, codec: UpdateCodec, max_rms_delta: float) -> ValidatedUpdate:
    """Decode the unmasked update in `reply` and recompute its summary, or raise `InvalidUpdateError`."""
    try:
        update = codec.decode_update(reply.update_bytes)
    except ValueError as error:
        raise InvalidUpdateError(ExclusionCause.MALFORMED, str(error)) from error
    try:
        update, summary = update.clip_and_summarise(codec.layout, max_rms_delta)
    except ValueError as error:
        raise InvalidUpdateError(ExclusionCause.NON_FINITE, str(error)) from error
    if reported := reply.metrics.summary:  # only the client knows the norm before its own clipping
        summary = summary.model_copy(update={"norm": max(summary.norm, reported.norm)})
    validate_summary(summary, codec.layout)
    return ValidatedUpdate(reply.metrics, summary, update)


def cap_sample_counts(sample_counts: list[int], limits: ServerLimits) -> list[float]:
    """Sample counts are self-reported, so they are capped to keep one client from dominating the model."""
    max_sample_count = limits.max_weight_ratio * statistics.median_low(sample_counts)
    return [min(sample_count, max_sample_count) for sample_count in sample_counts]


def find_norm_outliers(updates: Mapping[str, ValidatedReply], limits: ServerLimits) -> dict[str, Exclusion]:
    norms = {name: update.summary.norm for name, update in updates.items() if update.summary.norm > 0}
    # More samples mean more steps and a larger norm, for which a large lab must not be excluded.
    scaled_norms = {name: norm / math.sqrt(updates[name].metrics.samples) for name, norm in norms.items()}
    outliers = {}
    for name in norms:
        ratio = min(values[name] / _compute_peer_median(values, name) for values in (norms, scaled_norms))
        if ratio > limits.max_length_ratio:
            detail = f"its norm is {ratio:.0f} times that of the other labs' updates"
            outliers[name] = Exclusion(ExclusionCause.NORM_TOO_LARGE, detail)
    return outliers


def find_label_fit_outliers(
    metrics: Mapping[str, ClientMetrics], limits: ServerLimits
) -> dict[str, Exclusion]:
    """An untrained network fits no lab's labels, so a low fit counts only if the peers' fit is high."""
    fits = {name: metrics[name].fit for name in metrics}
    known_fits = {name: fit for name, fit in fits.items() if fit is not None}
    outliers = {}
    for name, fit in known_fits.items():
        peer_fit = _compute_peer_median(known_fits, name)
        if fit < limits.min_label_fit and peer_fit > max(2 * limits.min_label_fit, fit):
            outliers[name] = Exclusion(ExclusionCause.LOW_LABEL_FIT, f"fit {fit:.2f}, others {peer_fit:.2f}")
    return outliers


def _compute_peer_median(values: dict[str, float], client_name: str) -> float:
    """The median over the other clients, or this client's value if there are none."""
    peer_values = [value for name, value in values.items() if name != client_name]
    return statistics.median(peer_values or [values[client_name]])

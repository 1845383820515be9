"""Why a client's update does not count in a round."""

from dataclasses import dataclass
from enum import StrEnum


class ExclusionCause(StrEnum):
    """The values are stored in the round history, and shown to the operator and to the excluded lab."""

    STALE = "refused, stale"
    INVALID_SAMPLE_COUNT = "refused, absurd sample count"
    MALFORMED = "refused, misshapen"
    OVERSIZED = "refused, oversized"
    NON_FINITE = "refused, non-finite"
    NORM_TOO_LARGE = "refused, too large"
    INVALID_STATISTICS = "refused, impossible statistics"
    INVALID_SENSITIVITIES = "refused, impossible sensitivities"
    LOW_LABEL_FIT = "refused, its masks do not seem to belong to its images"
    MASKING_DECLINED = "did not take part in the masked sum"
    REVOKED = "revoked"
    TIMEOUT = "missed the deadline"
    UNAVAILABLE = "did not finish"


@dataclass(frozen=True)
class Exclusion:
    cause: ExclusionCause
    detail: str = ""
    """For the operator only, because it can contain other labs' values."""

    def __str__(self) -> str:
        """The stored form."""
        return f"{self.cause}: {self.detail}" if self.detail else str(self.cause)


def parse_exclusions(stored_exclusions: dict[str, str]) -> dict[str, Exclusion]:
    """Deserialise `RoundRecord.left_out`. An unknown cause, which a later release may store, is omitted."""
    fields = {name: stored.partition(": ") for name, stored in stored_exclusions.items()}
    return {
        name: Exclusion(ExclusionCause(cause), detail)
        for name, (cause, _, detail) in fields.items()
        if cause in set(ExclusionCause)
    }


def format_exclusions(exclusions: dict[str, Exclusion]) -> dict[str, str]:
    return {name: str(exclusion) for name, exclusion in exclusions.items()}


class InvalidUpdateError(Exception):
    """A reply that must not be aggregated."""

    def __init__(self, cause: ExclusionCause, detail: str = "") -> None:
        self.exclusion = Exclusion(cause, detail)
        super().__init__(str(self.exclusion))

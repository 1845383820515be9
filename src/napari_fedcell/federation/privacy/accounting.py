"""The noise that a plan's privacy settings need, and a lab's ledger of the budget that it has spent."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pydantic import Field

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.plan import PrivacySettings
from napari_fedcell.utils.storage import Settings, VersionedRecord

RENYI_ORDERS = [1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256]


class BudgetExhaustedError(FedcellError):
    """Another round would exceed the plan's epsilon."""


class PrivacyCharge(Settings):
    """`step_count` applications of the Poisson-subsampled Gaussian mechanism."""

    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(gt=0, le=1)
    step_count: int = Field(ge=1)


@contextmanager
def _preserve_root_logger() -> Iterator[None]:
    """Importing Opacus calls `logging.basicConfig`, which has no effect while the root has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@cache
def compute_round_charge(privacy: PrivacySettings, round_count: int) -> PrivacyCharge:
    """The charge of one round, with the least noise that keeps `round_count` of them within the budget."""
    with _preserve_root_logger():
        from opacus.accountants.utils import get_noise_multiplier

    noise_multiplier = get_noise_multiplier(
        target_epsilon=privacy.epsilon,
        target_delta=privacy.delta,
        sample_rate=privacy.sample_rate,
        steps=round_count * privacy.steps_per_round,
        alphas=RENYI_ORDERS,
    )
    return PrivacyCharge(
        noise_multiplier=noise_multiplier, sample_rate=privacy.sample_rate, step_count=privacy.steps_per_round
    )


def compute_epsilon(charges: Sequence[PrivacyCharge], delta: float) -> float:
    with _preserve_root_logger():
        from opacus.accountants import RDPAccountant

    step_counts: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        step_counts[charge.noise_multiplier, charge.sample_rate] += charge.step_count
    accountant = RDPAccountant()
    accountant.history = [(*mechanism, count) for mechanism, count in step_counts.items()]
    return max(float(accountant.get_epsilon(delta, RENYI_ORDERS)), 0.0)


class _LedgerRecord(VersionedRecord):
    charges: list[PrivacyCharge]


class PrivacyLedger:
    """Every private update that a lab has computed for sending, under any plan and in any federation.

    It ignores which images were used, so that the round in which a lab stops reveals nothing about them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def compute_spent_epsilon(self, delta: float) -> float:
        return compute_epsilon(self._read_charges(), delta)

    def describe_budget(self, privacy: PrivacySettings) -> str:
        spent_epsilon = self.compute_spent_epsilon(privacy.delta)
        return f"Privacy budget: epsilon {spent_epsilon:.2f} of {privacy.epsilon:g} spent."

    def check_budget(self, charge: PrivacyCharge, privacy: PrivacySettings) -> None:
        if compute_epsilon([*self._read_charges(), charge], privacy.delta) > privacy.epsilon:
            raise BudgetExhaustedError(
                f"{self.describe_budget(privacy)} Another round would exceed it, so this lab has stopped."
            )

    def add_charge(self, charge: PrivacyCharge, privacy: PrivacySettings) -> None:
        """Write `charge` to disk, or raise. The caller holds the client lock."""
        self.check_budget(charge, privacy)
        _LedgerRecord(charges=[*self._read_charges(), charge]).write_json(self.path, private=True)

    def _read_charges(self) -> list[PrivacyCharge]:
        return _LedgerRecord.read_json(self.path).charges if self.path.exists() else []

"""A lab's persistent state: its key, consent, scores, transmission log and control flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout
from pydantic import Field

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.privacy.accounting import PrivacyLedger
from napari_fedcell.federation.privacy.audit_log import AuditLog
from napari_fedcell.federation.protocol.invites import Invite, hash_token
from napari_fedcell.federation.protocol.keys import generate_private_key
from napari_fedcell.utils.storage import VersionedRecord, acquire_file_lock, get_data_directory

ControlFlag = Literal["pause", "leave"]


def get_federation_directory() -> Path:
    path = get_data_directory() / "federation"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def get_transmission_log() -> AuditLog:
    return AuditLog(get_federation_directory() / "sent.jsonl")


def get_privacy_ledger() -> PrivacyLedger:
    return PrivacyLedger(get_federation_directory() / "privacy-ledger.json")


def _get_pointer_path() -> Path:
    return get_federation_directory() / "current.json"


class _CurrentMembership(VersionedRecord):
    file_name: str


class Membership(VersionedRecord):
    """An invite and the key generated for it. Joining another federation preserves this file."""

    invite: Invite
    key: str
    lab: str | None = None
    """The lab's name on the server, once it is enrolled."""
    agreement: str | None = None
    score_by_round: dict[int, float] = Field(default_factory=dict)

    @staticmethod
    def has_current() -> bool:
        return _get_pointer_path().exists()

    @classmethod
    def load_or_create(cls, invite_text: str | None = None) -> Self:
        """The membership for this invite, new and unsaved the first time, or else the one last used."""
        if invite_text and invite_text.strip():
            membership = cls(invite=Invite.from_text(invite_text), key=generate_private_key())
            return cls.read_json(membership.path) if membership.path.exists() else membership
        if not cls.has_current():
            raise FedcellError(
                "This lab is in no federation yet. Give the invite that the operator sent you."
            )
        pointer = _CurrentMembership.read_json(_get_pointer_path())
        return cls.read_json(get_federation_directory() / pointer.file_name)

    @property
    def path(self) -> Path:
        return get_federation_directory() / f"membership-{hash_token(self.invite.token)[:16]}.json"

    def save(self) -> None:
        self.write_json(self.path, private=True)

    def record_score(self, round_number: int, score: float) -> None:
        """Save a new score. Scores of later rounds predate a rollback, and are discarded."""
        if self.score_by_round.get(round_number) != score:
            previous_scores = {key: value for key, value in self.score_by_round.items() if key < round_number}
            self.score_by_round = previous_scores | {round_number: score}
            self.save()

    def revoke_consent(self) -> None:
        self.agreement = None
        self.save()

    def set_as_current(self) -> None:
        _CurrentMembership(file_name=self.path.name).write_json(_get_pointer_path())


@contextmanager
def acquire_client_lock(*, keeps_pause: bool) -> Iterator[None]:
    """Held by the one process that trains for this lab."""
    busy_message = (
        "This lab is already taking part, in another window or terminal. End that with: fedcell leave"
    )
    with acquire_file_lock(get_federation_directory() / "join.lock", busy_message):
        set_control_flag("pause", keeps_pause and is_flag_set("pause"))
        set_control_flag("leave", False)
        yield


def is_client_running() -> bool:
    try:
        with FileLock(get_federation_directory() / "join.lock").acquire(blocking=False):
            return False
    except Timeout:
        return True


def set_control_flag(name: ControlFlag, is_set: bool) -> None:
    """Flags are empty files, so that any window or terminal can control the training process."""
    path = get_federation_directory() / name
    if is_set:
        path.touch()
    else:
        path.unlink(missing_ok=True)


def is_flag_set(name: ControlFlag) -> bool:
    return (get_federation_directory() / name).exists()

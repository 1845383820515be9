"""The invited, enrolled and revoked clients. The server and the operator's commands share the file."""

import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from filelock import FileLock
from pydantic import BaseModel

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.invites import Invite, hash_token
from napari_fedcell.federation.server.exchange import RegistrationState
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.utils.storage import VersionedRecord

MAX_NAME_LENGTH = 100
MAX_INVITE_DAYS = 365


class AuthorizationError(FedcellError):
    """An invite or key that cannot be enrolled."""


class RegisteredClient(BaseModel):
    name: str
    token_hash: str
    expires: datetime
    public_key: str | None = None
    revoked: bool = False
    shares_name: bool = False

    @property
    def state(self) -> RegistrationState:
        if self.revoked:
            return RegistrationState.REVOKED
        if self.public_key:
            return RegistrationState.ENROLLED
        if self.expires < datetime.now(UTC):
            return RegistrationState.INVITE_EXPIRED
        return RegistrationState.INVITED


class _ClientList(VersionedRecord):
    members: list[RegisteredClient]


class ClientRegistry:
    def __init__(self, state_directory: StateDirectory) -> None:
        state_directory.load_config()
        self._state_directory = state_directory
        self._path = state_directory.labs_path
        if not self._path.exists():
            state_directory.validate_files()
        self._lock = FileLock(state_directory.path / "labs.lock")
        self._cache: tuple[object, list[RegisteredClient]] = (None, [])

    def list_clients(self) -> list[RegisteredClient]:
        """Reread the file if it has changed, so that a revocation applies to the next request."""
        if self._get_file_version() != self._cache[0]:
            with self._lock:
                self._cache = self._get_file_version(), self._read_clients()
        return self._cache[1]

    def find_by_public_key(self, public_key: str) -> RegisteredClient | None:
        return next((client for client in self.list_clients() if client.public_key == public_key), None)

    def create_invite(self, name: str, days: float = 7.0) -> str:
        """An invite for a new lab. It replaces an unused one for the same name."""
        name = _normalise_name(name)
        config = self._state_directory.load_config()
        token = secrets.token_hex(16)
        if not 0 < days <= MAX_INVITE_DAYS:
            raise FedcellError(f"An invite lasts more than 0 and at most {MAX_INVITE_DAYS} days, not {days}.")
        expires = datetime.now(UTC) + timedelta(days)
        with self._edit_clients() as clients:
            if existing_client := _find_by_name(clients, name):
                if existing_client.public_key:
                    raise FedcellError(
                        f"'{existing_client.name}' is already enrolled. To replace its key, revoke it first."
                    )
                clients.remove(existing_client)
            clients.append(RegisteredClient(name=name, token_hash=hash_token(token), expires=expires))
            self._state_directory.audit_log.append_event(
                "invited", lab=name, expires=expires.isoformat(timespec="seconds")
            )
        return Invite(address=config.address, authority=config.authority, token=token).to_text()

    def get_invited_client(self, token: str) -> RegisteredClient:
        """Raises `AuthorizationError` unless `token` belongs to an unused invite."""
        return _get_invited_client(self.list_clients(), token)

    def enrol_client(self, token: str, public_key: str) -> RegisteredClient:
        with self._edit_clients() as clients:
            client = _get_invited_client(clients, token)
            if any(other.public_key == public_key for other in clients):
                raise AuthorizationError("This key has been enrolled before. Each invite needs a new one.")
            client.public_key = public_key
            self._state_directory.audit_log.append_event(
                "enrolled", lab=client.name, key=hash_token(public_key)
            )
        return client

    def list_shared_names(self, recipient: str) -> list[str]:
        """The labs other than `recipient` that have agreed to be named."""
        return [
            client.name
            for client in self.list_clients()
            if client.shares_name and not client.revoked and client.name != recipient
        ]

    def set_name_sharing(self, public_key: str | None, shares_name: bool) -> None:
        with self._edit_clients() as clients:
            for client in clients:
                if client.public_key == public_key:
                    client.shares_name = shares_name

    def revoke_client(self, name: str) -> str:
        with self._edit_clients() as clients:
            client = _find_by_name(clients, _normalise_name(name))
            if client is None:
                raise FedcellError(
                    f"No lab called '{name}' is invited or enrolled. 'fedcell labs' lists them."
                )
            client.revoked = True
        self._state_directory.audit_log.append_event("revoked", lab=client.name)
        return client.name

    def _get_file_version(self) -> object:
        file_status = self._path.stat() if self._path.exists() else None
        return file_status and (file_status.st_ino, file_status.st_mtime_ns, file_status.st_size)

    def _read_clients(self) -> list[RegisteredClient]:
        return _ClientList.read_json(self._path).members if self._path.exists() else []

    @contextmanager
    def _edit_clients(self) -> Iterator[list[RegisteredClient]]:
        with self._lock:
            clients = self._read_clients()
            yield clients
            _ClientList(members=clients).write_json(self._path, private=True)


def _normalise_name(name: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise FedcellError(f"A lab's name has 1 to {MAX_NAME_LENGTH} printable characters.")
    return name


def _find_by_name(clients: list[RegisteredClient], name: str) -> RegisteredClient | None:
    return next(
        (client for client in clients if client.name.casefold() == name.casefold() and not client.revoked),
        None,
    )


def _get_invited_client(clients: list[RegisteredClient], token: str) -> RegisteredClient:
    token_hash = hash_token(token)
    client = next((client for client in clients if client.token_hash == token_hash), None)
    if client and client.state == RegistrationState.INVITED:
        return client
    causes: dict[RegistrationState | None, str] = {
        None: "is not known to the server; a newer one may have replaced it",
        RegistrationState.ENROLLED: "has already been used",
        RegistrationState.INVITE_EXPIRED: "has expired",
        RegistrationState.REVOKED: "was revoked",
    }
    raise AuthorizationError(
        f"This invite {causes[client.state if client else None]}. Ask the operator for a new one."
    )

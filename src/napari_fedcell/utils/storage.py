"""The data directory, atomic writes, file locks and versioned JSON records."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import platformdirs
from pydantic import BaseModel, ConfigDict, ValidationError

from napari_fedcell.errors import FedcellError, UnsupportedVersionError, format_validation_error
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.permissions import restrict_to_owner

Device = Literal["auto", "cpu", "cuda", "mps"]
T = TypeVar("T")


def get_data_directory() -> Path:
    """Return the directory of this lab's keys, models and settings."""
    return Path(os.environ.get("FEDCELL_HOME") or platformdirs.user_data_path("napari-fedcell", False))


@contextmanager
def write_atomically(path: Path, *, private: bool = False, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary file beside `path`, which replaces `path` if the block succeeds.

    A `private` file is readable by its owner only.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{suffix or path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(mode=0o600 if private else 0o666)
        try:
            if private:
                restrict_to_owner(temporary_path)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            retry_with_backoff(lambda: temporary_path.replace(path))
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        may_be_locked = isinstance(error, PermissionError) and os.name == "nt"
        advice = " Is it open in another program?" if may_be_locked else ""
        raise FedcellError(f"Cannot write {path}: {error.strerror or error}.{advice}") from error


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write a file atomically."""
    with write_atomically(path, private=private) as temporary_path:
        temporary_path.write_bytes(content)


def is_writable(directory: Path) -> bool:
    """Create a probe file, since the mode bits reflect neither Windows ACLs nor network shares."""
    probe = directory / f".{uuid.uuid4().hex}"
    try:
        probe.touch()
        probe.unlink()
    except OSError:
        return False
    return True


def get_size_and_mtime(path: Path) -> tuple[int, int] | None:
    """Return the size in bytes and the modification time in ns, or None for a missing file."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def back_up_file(path: Path) -> None:
    """Move a file to the first `replaced/N` directory beside it that has no file of its name."""
    backup_root = path.parent / "replaced"
    number = find_unused_name("1", lambda name: (backup_root / name / path.name).exists(), "{number}")
    (backup_root / number).mkdir(parents=True, exist_ok=True)
    path.rename(backup_root / number / path.name)


@contextmanager
def acquire_file_lock(lock_file: Path, locked_message: str) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases even if this process is killed."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout as error:
        raise FedcellError(locked_message) from error
    except OSError as error:
        raise FedcellError(f"Cannot write to the directory {lock_file.parent}: {error.strerror}.") from error
    with lock:
        yield


def retry_with_backoff(action: Callable[[], T]) -> T:
    """Retry on Windows, which denies access to a file that a virus scanner or sync client has open."""
    for seconds in (0.02, 0.1, 0.3, 0.6, 1) if os.name == "nt" else ():
        with suppress(PermissionError):
            return action()
        time.sleep(seconds)
    return action()


class Settings(BaseModel):
    """Immutable values, validated on construction."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def validate_model(model_class: type[S], fields: Mapping[str, Any], message_prefix: str = "") -> S:
    """Validate a user's values, or raise a `FedcellError` that names the invalid fields."""
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        raise FedcellError(message_prefix + format_validation_error(error)) from None


class VersionedRecord(BaseModel):
    """A stored JSON document. A subclass increments `format_version` when its layout changes."""

    model_config = ConfigDict(extra="forbid")

    format_version: int = 1

    @classmethod
    def from_json(cls, content: str | bytes, source: object) -> Self:
        """Read the document from JSON; errors name `source`."""
        try:
            fields = json.loads(content)
            version = fields["format_version"]
            supported_version = cls.model_fields["format_version"].default
            if version > supported_version:
                raise UnsupportedVersionError(
                    f"{source} has format version {version}, and this napari-fedcell reads up to "
                    f"{supported_version}. Update napari-fedcell to open it."
                )
            return cls.model_validate(fields)
        except ValidationError as error:
            raise FedcellError(f"{source} is damaged: {format_validation_error(error)}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise FedcellError(f"{source} is damaged, or is not a napari-fedcell file.") from error

    @classmethod
    def read_json(cls, path: Path) -> Self:
        try:
            return cls.from_json(retry_with_backoff(path.read_bytes), path)
        except OSError as error:
            raise FedcellError(f"Cannot read {path}: {error.strerror}.") from error

    def write_json(self, path: Path, *, private: bool = False) -> None:
        write_bytes(path, self.model_dump_json(indent=1).encode(), private=private)

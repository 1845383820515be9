"""Hash-chained logs, one JSON object per line: the server's audit log and a lab's transmission log.

A line ends with the SHA-256 of the previous hash and its own content. A line without a hash, from release
0.1.0 or a power failure, is hashed in the same way, and so is covered by the next line that has one.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any

from filelock import FileLock

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import Settings

_HASH_SUFFIX_PATTERN = re.compile(rb', "hash": "([0-9a-f]{64})"\}\s*\Z')
_TAIL_BYTES = 100  # more than a hash suffix


class ChainVerification(Settings):
    line_count: int
    unchained_count: int
    """The final lines that no hash covers yet."""
    broken_line: int | None
    """The number of the first line whose hash does not match, from 1."""
    last_hash: str


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append_event(self, event: str, **details: Any) -> None:
        """Append a complete line, or nothing."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        content = json.dumps({"format_version": 1, "time": time, "event": event} | details).encode()[:-1]
        try:
            with FileLock(self.path.with_suffix(".lock")), self.path.open("a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                line = self._create_line(file, size, content)
                if file.write(line) != len(line):
                    file.truncate(size)
                    raise OSError("the disk is full")
                os.fsync(file.fileno())
        except OSError as error:
            raise FedcellError(f"Cannot write {self.path}: {error.strerror or error}.") from error

    def verify_chain(self) -> ChainVerification:
        lines = self._read_lines()
        last_hash = ""
        chained_count = 0
        broken_line = None
        for number, line in enumerate(lines, 1):
            if match := _HASH_SUFFIX_PATTERN.search(line):
                if match[1].decode() != _compute_hash(last_hash, line[: match.start()]):
                    broken_line = broken_line or number
                last_hash = match[1].decode()
                chained_count = number
            else:
                last_hash = _compute_hash(last_hash, line)
        return ChainVerification(
            line_count=len(lines),
            unchained_count=len(lines) - chained_count,
            broken_line=broken_line,
            last_hash=last_hash,
        )

    def read_entries(self) -> Iterator[dict[str, Any]]:
        for line in self._read_lines():
            with suppress(ValueError):  # a power failure can truncate a line
                yield json.loads(line)

    def contains_text(self, text: str) -> bool:
        if not self.path.exists():
            return False
        with self.path.open(encoding="utf-8", errors="replace") as file:
            return any(text in line for line in file)

    def _read_lines(self) -> list[bytes]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        return [line for line in lines if line.strip()]

    def _create_line(self, file: FileIO, size: int, content: bytes) -> bytes:
        file.seek(max(size - _TAIL_BYTES, 0))
        tail = file.read()
        match = _HASH_SUFFIX_PATTERN.search(tail)
        previous_hash = match[1].decode() if match else self.verify_chain().last_hash
        separator = b"\n" if tail and not tail.endswith(b"\n") else b""
        return separator + content + f', "hash": "{_compute_hash(previous_hash, content)}"}}\n'.encode()


def _compute_hash(previous_hash: str, content: bytes) -> str:
    return hashlib.sha256(previous_hash.encode() + content).hexdigest()

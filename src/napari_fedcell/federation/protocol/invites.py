"""The invite: one string with the server's address, its certificate authority, and a single-use token."""

import base64
import hashlib
import re
import zlib
from typing import Annotated, Self

from pydantic import StringConstraints

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.messages import Token
from napari_fedcell.utils.storage import VersionedRecord

INVITE_PREFIX = "fedcell-invite-"
MAX_INVITE_BYTES = 50_000
ADDRESS_PATTERN = r"^([A-Za-z0-9_][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$"
Address = Annotated[str, StringConstraints(pattern=ADDRESS_PATTERN)]


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class Invite(VersionedRecord):
    address: Address
    authority: str | None
    """The only certificate authority to trust, as PEM. None means the system's trust store."""
    token: Token

    def to_text(self) -> str:
        # Base 32 has no character that a mail client would interpret as markup, and zlib adds a checksum.
        compressed = zlib.compress(self.model_dump_json().encode(), 9)
        return INVITE_PREFIX + base64.b32encode(compressed).decode().rstrip("=").lower()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse an invite as copied from an email: wrapped, quoted, or with surrounding text."""
        characters = re.sub(r"[^a-z2-7]", "", text[:MAX_INVITE_BYTES].lower())
        _, prefix, code = characters.rpartition(INVITE_PREFIX.replace("-", ""))
        if not prefix:
            raise FedcellError(
                f"This is not an invite. An invite is one long word that starts with '{INVITE_PREFIX}'."
            )
        decompressor = zlib.decompressobj()
        try:
            content = decompressor.decompress(
                base64.b32decode(code + "a" * (-len(code) % 8), True), MAX_INVITE_BYTES
            )
        except zlib.error:
            content = b""
        if not decompressor.eof:
            raise FedcellError("This invite is incomplete or was modified in transit. Copy all of it again.")
        return cls.from_json(content, "This invite")

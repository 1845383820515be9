"""The messages of one secure sum, in the order of its phases. Clients are indices into `client_keys`."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from napari_fedcell.utils.storage import Settings

SECRET_BYTES = 16  # one element of GF(2^128), the field of the Shamir implementation
KEY_BYTES = 32
UPDATE_ID_BYTES = 16
ENCRYPTED_SHARES_BYTES = 2 * SECRET_BYTES + 16  # with Poly1305's tag

PublicKey = Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Signature = Annotated[bytes, Field(max_length=160)]
Share = Annotated[bytes, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Ciphertext = Annotated[bytes, Field(min_length=ENCRYPTED_SHARES_BYTES, max_length=ENCRYPTED_SHARES_BYTES)]


class SecureMessage(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Summand(StrEnum):
    ROW_SCALES = "row scales"
    UPDATE = "update"


class KeysRequest(SecureMessage):
    """Starts a sum. Each client signs it, so all have the same weights and scales."""

    phase: Literal["keys"] = "keys"
    summand: Summand
    client_keys: list[str] = Field(min_length=1, max_length=4000)
    """The enrolled public keys of the clients whose updates passed screening."""
    sample_counts: list[Annotated[float, Field(ge=1)]]
    """Capped, in the order of `client_keys`. Empty if the strategy weights the clients equally."""
    max_delta: float = Field(ge=0)
    """No client changes a parameter by more than this."""
    row_scales: bytes = b""
    """The result of the preceding sum of `Summand.ROW_SCALES`, as uint32."""


class KeyAdvertisement(SecureMessage):
    """Two X25519 keys that exist for one sum only, signed with the enrolled key."""

    cipher_key: PublicKey
    mask_key: PublicKey
    update_id: Annotated[bytes, Field(max_length=UPDATE_ID_BYTES)]
    """Random. It changes whenever the client's update does."""
    signature: Signature


class SharesRequest(SecureMessage):
    phase: Literal["shares"] = "shares"
    advertisements: dict[int, KeyAdvertisement]


class EncryptedShares(SecureMessage):
    by_recipient: dict[int, Ciphertext]


class MaskRequest(SecureMessage):
    """The reply is the masked vector's bytes."""

    phase: Literal["mask"] = "mask"
    shares_by_sender: dict[int, EncryptedShares]


class ConfirmRequest(SecureMessage):
    phase: Literal["confirm"] = "confirm"
    survivors: set[int]
    """The clients whose masked vectors are in the sum."""


class Confirmation(SecureMessage):
    signature: Signature


class UnmaskRequest(SecureMessage):
    phase: Literal["unmask"] = "unmask"
    confirmations: dict[int, Confirmation]


class RevealedShares(SecureMessage):
    by_owner: dict[int, Share]
    """A share of a survivor's self-mask seed, or else of a dropped client's mask key."""


SecureRequest = KeysRequest | SharesRequest | MaskRequest | ConfirmRequest | UnmaskRequest
REQUEST_ADAPTER = TypeAdapter[SecureRequest](Annotated[SecureRequest, Field(discriminator="phase")])

"""One secure sum of integer vectors, with double masking and recovery from dropouts.

The protocol is that of Bonawitz et al. (CCS 2017, figure 4), with its signatures and consistency check.
Many clients mask along the sparse graph of Bell et al. (CCS 2020, algorithm 1).
"""

import hashlib
import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from statistics import median_low

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from napari_fedcell.federation.privacy import masking
from napari_fedcell.federation.privacy.masking import Vector
from napari_fedcell.federation.protocol import keys
from napari_fedcell.federation.protocol.messages import RoundConfig
from napari_fedcell.federation.protocol.secure_messages import (
    SECRET_BYTES,
    Confirmation,
    ConfirmRequest,
    EncryptedShares,
    KeyAdvertisement,
    KeysRequest,
    MaskRequest,
    RevealedShares,
    SharesRequest,
    UnmaskRequest,
)

AEAD_NONCE = bytes(12)  # each key encrypts one message
MAX_WEIGHT_RATIO = 10.0
"""Of a survivor's sample count to the median one. Far above it, the sum is nearly one client's vector."""


def count_neighbours(client_count: int, min_client_count: int) -> int:
    """All other clients for up to 11 clients, 12 for 32 clients, and 18 for 200.

    A client masks with at least half of them. That must exceed `min_client_count`, or a server that reports
    other dropouts to each client could isolate a smaller group whose masks cancel.
    """
    return min(2 * max(math.ceil(math.log2(client_count)) + 1, min_client_count), client_count - 1)


class NeighbourGraph:
    """A Harary graph: the clients form a ring in the order of their random keys, and link to the nearest."""

    def __init__(self, advertisements: Mapping[int, KeyAdvertisement], min_client_count: int) -> None:
        ring = sorted(advertisements, key=lambda client: (advertisements[client].mask_key, client))
        neighbour_count = count_neighbours(len(ring), min_client_count)
        radius = math.ceil(neighbour_count / 2)
        offsets = range(-radius, radius + 1)
        self.share_holders = {
            client: sorted({ring[(index + offset) % len(ring)] for offset in offsets})
            for index, client in enumerate(ring)
        }
        """For each client, its neighbours and itself."""
        # With a majority, no two disjoint sets of holders can reveal both secrets of one client.
        self.threshold = (neighbour_count + 1) // 2 + 1

    def list_neighbours(self, client: int, among: Collection[int]) -> list[int]:
        return [peer for peer in self.share_holders[client] if peer != client and peer in among]

    def is_connected(self, clients: set[int]) -> bool:
        """Otherwise the sum of each component could be unmasked separately."""
        unvisited = set(clients)
        stack = [unvisited.pop()]
        while stack:
            neighbours = self.list_neighbours(stack.pop(), unvisited)
            unvisited.difference_update(neighbours)
            stack += neighbours
        return not unvisited


class SumTranscript:
    """The public state of a sum, with the checks that each client and the server make.

    Every failed check raises ValueError.
    """

    def __init__(self, config: RoundConfig, request: KeysRequest, min_client_count: int) -> None:
        if len(set(request.client_keys)) < len(request.client_keys):
            raise ValueError("an enrolled key is listed twice")
        self._client_keys = dict(enumerate(request.client_keys))
        self._digest = hashlib.sha256(config.model_dump_json().encode() + request.to_bytes()).digest()
        self._quorum = min_client_count
        self._sample_counts = request.sample_counts or [1.0] * len(request.client_keys)
        if len(self._sample_counts) != len(request.client_keys):
            raise ValueError("sample_counts and client_keys differ in length")
        self.advertisements: dict[int, KeyAdvertisement] = {}
        self.senders: set[int] = set()
        """The clients that have shared their secrets."""
        self.survivors: set[int] = set()
        """The clients whose vectors are in the sum."""

    def format_advertisement(self, cipher_key: bytes, mask_key: bytes, update_id: bytes) -> bytes:
        return b"napari-fedcell keys" + self._digest + cipher_key + mask_key + update_id

    def format_confirmation(self) -> bytes:
        """It covers every client's fresh keys, so it cannot be replayed in another sum."""
        state = ascii((self.graph_digest, sorted(self.senders), sorted(self.survivors))).encode()
        return b"napari-fedcell survivors" + self._digest + hashlib.sha256(state).digest()

    def compute_cohort_digest(self, clients: Iterable[int]) -> str:
        """Identify the result of summing `clients`: their updates, and the request's weights and scales."""
        update_ids = sorted((client, self.advertisements[client].update_id) for client in clients)
        return hashlib.sha256(self._digest + ascii(update_ids).encode()).hexdigest()

    def verify_advertisement(self, client: int, advertisement: KeyAdvertisement) -> None:
        content = self.format_advertisement(
            advertisement.cipher_key, advertisement.mask_key, advertisement.update_id
        )
        keys.verify_signature(self._client_keys[client], advertisement.signature, content)

    def verify_confirmation(self, client: int, confirmation: Confirmation) -> None:
        keys.verify_signature(self._client_keys[client], confirmation.signature, self.format_confirmation())

    def set_advertisements(self, advertisements: dict[int, KeyAdvertisement]) -> None:
        self.check_quorum(advertisements, self._client_keys)
        public_keys = {key for entry in advertisements.values() for key in (entry.cipher_key, entry.mask_key)}
        if len(public_keys) < 2 * len(advertisements):
            raise ValueError("a round key is listed twice")
        self.advertisements = advertisements
        self.graph = NeighbourGraph(advertisements, self._quorum)
        mask_keys = sorted((client, entry.mask_key) for client, entry in advertisements.items())
        self.graph_digest = hashlib.sha256(ascii(mask_keys).encode()).digest()
        # Only one set of survivors can be confirmed by a majority.
        self._quorum = max(self._quorum, len(advertisements) // 2 + 1)

    def set_senders(self, senders: Iterable[int]) -> None:
        self.senders = set(senders)
        self.check_quorum(self.senders, self.advertisements)

    def set_survivors(self, survivors: Iterable[int]) -> None:
        self.survivors = set(survivors)
        self.check_quorum(self.survivors, self.senders)
        if not self.graph.is_connected(self.survivors):
            raise ValueError("the remaining labs are not connected by their masks")
        sample_counts = [self._sample_counts[client] for client in self.survivors]
        if max(sample_counts) > MAX_WEIGHT_RATIO * median_low(sample_counts):
            raise ValueError(f"one lab has over {MAX_WEIGHT_RATIO:g} times the median sample count")

    def check_quorum(self, clients: Collection[int], previous_clients: Collection[int]) -> None:
        if any(client not in previous_clients for client in clients):
            raise ValueError("a lab is listed that was not in the previous phase")
        if len(clients) < self._quorum:
            raise ValueError(f"{len(clients)} of the required {self._quorum} labs remain")


class SumParticipant:
    """One client's part. Its secrets are never stored. The caller runs each method once, in order."""

    def __init__(
        self,
        transcript: SumTranscript,
        index: int,
        enrolled_key: ec.EllipticCurvePrivateKey,
        update_id: bytes,
    ):
        self.transcript = transcript
        self._index = index
        self._enrolled_key = enrolled_key
        self._self_mask_seed = secrets.token_bytes(SECRET_BYTES)
        self._mask_key_seed = secrets.token_bytes(SECRET_BYTES)
        self._mask_key = masking.derive_mask_key(self._mask_key_seed)
        self._cipher_key = X25519PrivateKey.generate()
        self._shares: dict[int, bytes] = {}  # by owner: of its self-mask seed, then of its mask key's seed
        cipher_key = self._cipher_key.public_key().public_bytes_raw()
        mask_key = self._mask_key.public_key().public_bytes_raw()
        content = transcript.format_advertisement(cipher_key, mask_key, update_id)
        signature = keys.sign_content(enrolled_key, content)
        self.advertisement = KeyAdvertisement(
            cipher_key=cipher_key, mask_key=mask_key, update_id=update_id, signature=signature
        )

    def share_secrets(self, request: SharesRequest) -> EncryptedShares:
        transcript = self.transcript
        transcript.set_advertisements(request.advertisements)
        if request.advertisements.get(self._index) != self.advertisement:
            raise ValueError("this lab's round keys are missing")
        for client, advertisement in request.advertisements.items():
            transcript.verify_advertisement(client, advertisement)
        holders = transcript.graph.share_holders[self._index]
        seed_shares = masking.split_secret(self._self_mask_seed, holders, transcript.graph.threshold)
        key_shares = masking.split_secret(self._mask_key_seed, holders, transcript.graph.threshold)
        shares = {holder: seed_shares[holder] + key_shares[holder] for holder in holders}
        self._shares[self._index] = shares.pop(self._index)
        ciphertexts = {
            peer: self._create_cipher(peer, sender=self._index).encrypt(AEAD_NONCE, share, None)
            for peer, share in shares.items()
        }
        return EncryptedShares(by_recipient=ciphertexts)

    def mask_vector(self, request: MaskRequest, vector: Vector) -> None:
        """Mask `vector` in place."""
        transcript = self.transcript
        transcript.set_senders(request.shares_by_sender)
        neighbours = transcript.graph.list_neighbours(self._index, transcript.senders)
        if self._index not in transcript.senders or len(neighbours) + 1 < transcript.graph.threshold:
            raise ValueError("too few neighbours have shared their secrets")
        for peer in neighbours:
            try:
                ciphertext = request.shares_by_sender[peer].by_recipient[self._index]
                self._shares[peer] = self._create_cipher(peer, peer).decrypt(AEAD_NONCE, ciphertext, None)
            except (KeyError, InvalidTag) as error:
                raise ValueError("a neighbour's shares are missing or altered") from error
            secret = masking.compute_shared_secret(self._mask_key, transcript.advertisements[peer].mask_key)
            masking.apply_mask(vector, secret, _select_operation(self._index, peer))
        masking.apply_mask(vector, self._self_mask_seed, np.add)

    def confirm_survivors(self, request: ConfirmRequest) -> Confirmation:
        self.transcript.set_survivors(request.survivors)
        if self._index not in request.survivors:
            raise ValueError("this lab is listed as dropped")
        signature = keys.sign_content(self._enrolled_key, self.transcript.format_confirmation())
        return Confirmation(signature=signature)

    def reveal_shares(self, request: UnmaskRequest) -> RevealedShares:
        """The confirmed survivors select one share of each owner. The request cannot ask for the other."""
        survivors = self.transcript.survivors
        self.transcript.check_quorum(request.confirmations, survivors)
        for client, confirmation in request.confirmations.items():
            self.transcript.verify_confirmation(client, confirmation)
        shares = {
            owner: pair[:SECRET_BYTES] if owner in survivors else pair[SECRET_BYTES:]
            for owner, pair in self._shares.items()
        }
        return RevealedShares(by_owner=shares)

    def _create_cipher(self, peer: int, sender: int) -> ChaCha20Poly1305:
        peer_key = self.transcript.advertisements[peer].cipher_key
        secret = masking.compute_shared_secret(self._cipher_key, peer_key)
        # Holders that were shown another graph would have another majority, which could reveal both secrets.
        purpose = f"shares of client {sender} in graph {self.transcript.graph_digest.hex()}"
        return ChaCha20Poly1305(masking.derive_key(secret, purpose))


def remove_masks(vector: Vector, transcript: SumTranscript, revealed: Mapping[int, RevealedShares]) -> None:
    """Unmask, in place, the sum of the survivors' vectors. Raises ValueError if shares are missing."""
    graph = transcript.graph
    for owner in transcript.senders:
        shares = {
            holder: reply.by_owner[owner] for holder, reply in revealed.items() if owner in reply.by_owner
        }
        seed = masking.recover_secret(shares, graph.share_holders[owner], graph.threshold)
        if owner in transcript.survivors:
            masking.apply_mask(vector, seed, np.subtract)
            continue
        mask_key = masking.derive_mask_key(seed)
        for peer in graph.list_neighbours(owner, transcript.survivors):
            secret = masking.compute_shared_secret(mask_key, transcript.advertisements[peer].mask_key)
            masking.apply_mask(vector, secret, _select_operation(owner, peer))


def _select_operation(client: int, peer: int) -> np.ufunc:
    """Opposite for the two clients of a pair, so that their masks cancel."""
    return np.add if client < peer else np.subtract

"""Round messages and replies as Flower messages, and the ClientApp that handles them.

Flower transfers each record in a separate request. A message therefore has one JSON record and one record per
chunk of the update, where a state dict would take two requests for each of its hundreds of arrays.
"""

from collections.abc import Callable, Iterable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from pydantic import BaseModel

from napari_fedcell.federation.protocol.messages import ClientMetrics, ClientReply, RoundConfig, RoundMessage

MESSAGE_TTL_SECONDS = 10 * 365 * 86400.0  # the round loop cancels its messages explicitly


def pack_records(header: BaseModel, update_bytes: bytes, chunk_bytes: int) -> RecordDict:
    content = RecordDict({"header": ConfigRecord({"json": header.model_dump_json()})})
    for offset in range(0, len(update_bytes), chunk_bytes):
        chunk = update_bytes[offset : offset + chunk_bytes]
        content[f"piece-{offset}"] = ConfigRecord({"start": offset, "bytes": chunk})
    return content


def _unpack_records(message: Message) -> tuple[str, bytes]:
    records = dict(message.content.config_records)
    try:
        header = records.pop("header")["json"]
        chunks = []
        offset = 0
        while records:
            record = records.pop(f"piece-{offset}")
            chunk = record["bytes"]
            if record["start"] != offset or not isinstance(chunk, bytes):
                raise KeyError(offset)
            chunks.append(chunk)
            offset += len(chunk)
    except KeyError as error:
        raise ValueError("not a napari-fedcell message") from error
    return str(header), b"".join(chunks)


def create_flower_messages(message: RoundMessage, node_ids: Iterable[int], chunk_bytes: int) -> list[Message]:
    """One message for each node. They share their content, so that it is stored once."""
    content = pack_records(message.config, message.update_bytes, chunk_bytes)
    kind = message.config.kind.value
    return [Message(content, node_id, kind, ttl=MESSAGE_TTL_SECONDS) for node_id in node_ids]


def parse_round_message(message: Message) -> RoundMessage:
    """Raises ValueError for any other message, as does `parse_client_reply`."""
    header, update_bytes = _unpack_records(message)
    return RoundMessage(RoundConfig.model_validate_json(header), update_bytes)


def parse_client_reply(message: Message) -> ClientReply:
    header, update_bytes = _unpack_records(message)
    return ClientReply(ClientMetrics.model_validate_json(header), update_bytes)


def run_client_app(
    handle_message: Callable[[RoundMessage], ClientReply], message: Message, node_id: int, chunk_bytes: int
) -> Message:
    """Pass `message` through a ClientApp that calls `handle_message`, and return the reply."""
    app = ClientApp()

    def create_reply(request: Message, context: Context) -> Message:
        reply = handle_message(parse_round_message(request))
        content = pack_records(reply.metrics, reply.update_bytes, chunk_bytes)
        # Flower stores equal records once, so another lab's header could complete this reply mid-upload.
        content.config_records["header"]["node"] = str(node_id)
        return Message(content, reply_to=request)

    app.train()(create_reply)
    app.evaluate()(create_reply)
    app.query()(create_reply)
    return app(message, create_app_context(message.metadata.run_id, node_id))


def create_app_context(run_id: int, node_id: int) -> Context:
    """An empty context: both apps keep their state in their long-running process."""
    return Context(run_id, node_id, {}, RecordDict(), {})

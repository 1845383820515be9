"""Conversion between a Flower message and the objects in which it is transferred."""

from typing import Any

from flwr.app import Message
from flwr.app.message.message import remove_content_from_message
from flwr.proto import message_pb2
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

# Flower's Array can reference one chunk any number of times, and so inflate to any size.
_ALLOWED_OBJECTS = {"Message", "RecordDict", "ConfigRecord"}


def inflate_message(message_id: str, contents: dict[str, bytes]) -> Message:
    """Raises ValueError unless the objects form a message of plain records."""
    try:
        if not set(map(objects.get_object_type_from_object_content, contents.values())) <= _ALLOWED_OBJECTS:
            raise TypeError
        message = inflate_object_from_contents(message_id, contents)
        if not isinstance(message, Message):
            raise TypeError
    except Exception as error:  # Flower's parsers raise many exception types on invalid bytes
        raise ValueError("not a napari-fedcell message") from error
    message.metadata.__dict__["_message_id"] = message_id
    return message


def decompose_message(message: Message) -> tuple[Message, message_pb2.ObjectTree, dict[str, Any]]:
    message.metadata.__dict__["_message_id"] = message.object_id
    nested_objects = objects.get_all_nested_objects(message)
    return remove_content_from_message(message), objects.get_object_tree(message), nested_objects

"""The client side of Flower's Fleet API."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects

from napari_fedcell.federation.transport.flower_private.objects import decompose_message, inflate_message

MAX_OBJECTS_PER_MESSAGE = 10_000


class MessageLostError(Exception):
    """The server cancelled a message, or restarted, during its transfer."""


class SuperNode:
    """Receives and sends Flower messages through `post(endpoint, body)`. It cannot fetch an app."""

    def __init__(self, post: Callable[[str, bytes], bytes], node_id: int) -> None:
        self._post = post
        self._node = Node(node_id=node_id)

    def receive_message(self, max_bytes: int) -> Message:
        """Return the pending message. Raise `MessageLostError` if there is none, ValueError if invalid."""
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        response = self._call_endpoint("pull-messages", request, fleet_pb2.PullMessagesResponse)
        if not (response.messages_list and response.message_object_trees):
            raise MessageLostError
        run_id = response.messages_list[0].metadata.run_id
        tree = response.message_object_trees[0]
        contents = {}
        received_bytes = 0
        for subtree in objects.iterate_object_tree(tree):
            object_request = message_pb2.PullObjectRequest(
                node=self._node, run_id=run_id, object_id=subtree.object_id
            )
            object_response = self._call_endpoint(
                "pull-object", object_request, message_pb2.PullObjectResponse
            )
            if not object_response.object_available:
                raise MessageLostError
            contents[subtree.object_id] = object_response.object_content
            received_bytes += len(object_response.object_content)
            if received_bytes > max_bytes or len(contents) > MAX_OBJECTS_PER_MESSAGE:
                raise ValueError("the message is larger than any update of the model")
        return inflate_message(tree.object_id, contents)

    def send_message(self, message: Message) -> None:
        with objects.no_object_id_recompute():
            envelope, tree, nested_objects = decompose_message(message)
            request = fleet_pb2.PushMessagesRequest(
                node=self._node, messages_list=[message_to_proto(envelope)], message_object_trees=[tree]
            )
            response = self._call_endpoint("push-messages", request, fleet_pb2.PushMessagesResponse)
            if not response.objects_to_push:
                raise MessageLostError
            for object_id in nested_objects.keys() & set(response.objects_to_push):
                object_request = message_pb2.PushObjectRequest(
                    node=self._node,
                    run_id=message.metadata.run_id,
                    session_id=response.session_id,
                    object_id=object_id,
                    object_content=nested_objects[object_id].deflate(),
                )
                if not self._call_endpoint(
                    "push-object", object_request, message_pb2.PushObjectResponse
                ).stored:
                    raise MessageLostError

    def _call_endpoint(self, endpoint: str, request: Any, response_type: Any) -> Any:
        return response_type.FromString(self._post(endpoint, request.SerializeToString()))

"""The server side of Flower's Fleet API."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Context, Error, Message
from flwr.app.message.message import make_message
from flwr.common.constant import HEARTBEAT_INTERVAL_INF, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

from napari_fedcell.federation.transport.flower_apps import create_app_context
from napari_fedcell.federation.transport.flower_private.objects import decompose_message, inflate_message

FLEET_ENDPOINTS = ("pull-messages", "pull-object", "push-messages", "push-object")


class SuperLink(InMemoryGrid):
    """A SuperLink with one endless run: clients use `fleet_app`, and the ServerApp uses the Grid methods."""

    state: Any

    def __init__(self) -> None:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it reports every late reply as an error
        factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
        super().__init__(factory)
        state = self.state
        run_id = state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        run = state.get_run_info(run_ids=[run_id])[0]
        self.set_run(run)
        state.claim_task(run.primary_task_id)
        state.activate_task(run.primary_task_id)
        state.task_token_store.clear()  # or the run would fail after a minute without a SuperExec's heartbeat
        TaskIdentity.run_id = run_id
        TaskIdentity.task_id = run.primary_task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self.fleet_app = _create_fleet_app(factory)
        self._run_id = run_id
        self._store = state.object_store
        self._partial_replies: dict[str, Message] = {}

    def run_server_app(self, main: Callable[[], object]) -> None:
        """Call `main` as the main function of a ServerApp on this grid."""
        app = ServerApp()

        @app.main()
        def run_main(grid: Grid, context: Context) -> None:
            main()

        app(self, create_app_context(self._run_id, self.node.node_id))

    def register_node(self, public_key: bytes) -> int:
        """Return the node ID of an enrolled key. The gateway, not Flower, tracks which nodes are online."""
        node_id = self.state.get_node_id_by_public_key(public_key)
        node_id = node_id or self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)
        self.state.acknowledge_node_heartbeat(node_id, HEARTBEAT_INTERVAL_INF)
        return node_id

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        with objects.no_object_id_recompute():  # content that the messages share is hashed once
            for message in messages:
                envelope, tree, nested_objects = decompose_message(message)
                for object_id in self._store.preregister(self._run_id, tree):
                    self._store.put(object_id, nested_objects[object_id].deflate())
                message_ids.append(self.state.store_message_ins(envelope))
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the complete replies. Flower's Grid would block on a partially uploaded one."""
        message_ids = set(message_ids)
        for reply in self.state.get_message_res(message_ids - self._partial_replies.keys(), self._run_id):
            self._partial_replies[reply.metadata.reply_to_message_id] = reply
        replies = []
        for message_id in message_ids & self._partial_replies.keys():
            complete_reply = self._assemble_reply(self._partial_replies[message_id])
            if complete_reply is not None:
                self.delete_message(message_id)
                replies.append(complete_reply)
        return replies

    def delete_message(self, message_id: str) -> None:
        """Delete a message and any received part of its reply."""
        self.state.delete_messages({message_id})
        self._store.delete(message_id)
        if reply := self._partial_replies.pop(message_id, None):
            self._store.delete(reply.metadata.message_id)

    def delete_all_messages(self) -> None:
        """Delete every message and incomplete upload, so that memory does not grow over the rounds."""
        self.state.delete_messages(self.state.get_message_ids_from_run_id(self._run_id))
        self.state.delete_sessions_in_run(self._run_id)
        self._store.clear()
        self._partial_replies.clear()

    def _assemble_reply(self, envelope: Message) -> Message | None:
        if envelope.has_error():
            return envelope
        contents: dict[str, bytes] = {}
        pending_ids = [envelope.metadata.message_id]
        while pending_ids:
            object_id = pending_ids.pop()
            entry = self._store.store.get(object_id)
            if entry is None or not entry.is_available:
                return None
            contents[object_id] = entry.content
            pending_ids += set(entry.child_object_ids) - contents.keys()
        try:
            # Flower has validated the envelope's metadata, but not the copy within the content.
            return make_message(
                envelope.metadata, inflate_message(envelope.metadata.message_id, contents).content
            )
        except ValueError:
            return make_message(envelope.metadata, error=Error(0))


def _create_fleet_app(factory: LinkStateFactory) -> Any:
    """Flower's Fleet routes with its node authentication, and without its Control and Runtime routes."""
    from fastapi import FastAPI
    from flwr.supercore.error import http_error_translator
    from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
    from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
    from flwr.superlink.routers.fleet.router import router

    service = FastAPI(openapi_url=None)
    service.add_middleware(NodeAuthMiddleware)
    service.add_middleware(ProtobufTranslationMiddleware)
    service.middleware("http")(http_error_translator)
    service.include_router(router)
    service.state.linkstate_factory = factory
    return service

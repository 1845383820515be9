"""Running a function in a child process, so that PyTorch and Flower can neither block nor crash napari.

`multiprocessing.Process` would import the user's `__main__` again and cannot set a child's environment, so
the child is started with `subprocess` and inherits one end of a `multiprocessing.Pipe`.
"""

import logging
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from napari_fedcell.errors import FedcellError, get_user_message
from napari_fedcell.utils.logs import configure_logging
from napari_fedcell.utils.processes import (
    SHUTDOWN_TIMEOUT_SECONDS,
    monitor_parent_process,
    start_child_process,
    terminate_child_process,
)
from napari_fedcell.utils.startup import freeze_imported_objects

IDLE_TIMEOUT_SECONDS = 0.1
CRASH_MESSAGE = "The training process ended unexpectedly. It may have run out of memory."
ResultT = TypeVar("ResultT")
logger = logging.getLogger(__spec__.name)


class ParentChannel:
    """The worker's end of the pipe. `stop_event` is set when the parent process has exited."""

    def __init__(self, connection: Any) -> None:
        self.stop_event = threading.Event()
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_event(self, event: object) -> None:
        self.send_message("event", event)

    def receive_reply(self) -> Any:
        """Block until the parent calls `send_reply`. Return None if it has closed the pipe."""
        with suppress(EOFError, OSError):
            return self._connection.recv()
        return None

    def send_message(self, message_type: str, payload: object) -> None:
        with self._send_lock, suppress(OSError):  # the parent is gone or is terminating this process
            self._connection.send((message_type, payload))


class ChildProcess(Generic[ResultT]):
    """Runs `worker(channel, *arguments)`, a function of an importable module. Use it as a context manager.

    Arguments, events, replies and the result are pickled. `name`, if set, prefixes error messages.
    """

    result: ResultT
    """The worker's return value, once `iterate_events` has ended."""

    def __init__(
        self,
        worker: Callable[..., ResultT],
        *arguments: object,
        environment: Mapping[str, str] | None = None,
        name: str = "",
    ) -> None:
        self.name = name
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            self.process = start_child_process(
                __name__,
                child_connection.fileno(),
                environment=dict(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                **_share_handle(child_connection.fileno()),
            )
        self.send_reply((worker, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def is_finished(self) -> bool:
        return hasattr(self, "result")

    def send_reply(self, reply: object) -> None:
        with suppress(OSError):  # the child has exited, which `iterate_events` reports
            self.connection.send(reply)

    def close(self) -> None:
        self.connection.close()
        terminate_child_process(self.process)

    def receive_event(self) -> Any:
        """Return the next event, or None after storing the result. Raise the worker's error."""
        try:
            message_type, payload = self.connection.recv()
        except (EOFError, OSError):
            message_type = "error"
            payload = CRASH_MESSAGE
        if message_type == "event":
            return payload
        with suppress(subprocess.TimeoutExpired):  # the child's file locks are released when it exits
            self.process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        logger.info("Process %d ended with exit status %s", self.process.pid, self.process.poll())
        if message_type == "error":
            logger.error("Process %d failed: %s", self.process.pid, payload)
            raise FedcellError(f"{self.name}: {payload}" if self.name else payload)
        self.result = payload
        return None


ChildT = TypeVar("ChildT", bound=ChildProcess[Any])


def iterate_events(*children: ChildT) -> Iterator[tuple[ChildT, Any]]:
    """Yield `(child, event)` until every worker has returned. A worker's error raises `FedcellError`.

    The event is None when a child finishes and after each `IDLE_TIMEOUT_SECONDS` without a message, so that
    the caller can report progress, and thereby be cancelled.
    """
    while running := {child.connection: child for child in children if not child.is_finished}:
        ready_connections = multiprocessing.connection.wait(list(running), IDLE_TIMEOUT_SECONDS)
        for connection, child in running.items():
            if connection in ready_connections:
                yield child, child.receive_event()
            elif not ready_connections:
                yield child, None


if sys.platform == "win32":

    def _share_handle(handle: int) -> dict[str, Any]:
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}

    def _open_connection(handle: int) -> Any:
        os.set_handle_inheritable(handle, False)
        return multiprocessing.connection.PipeConnection(handle)

else:

    def _share_handle(handle: int) -> dict[str, Any]:
        return {"pass_fds": [handle]}

    def _open_connection(handle: int) -> Any:
        os.set_inheritable(handle, False)  # a grandchild that held it open would hide this process's exit
        return multiprocessing.connection.Connection(handle)


def _run_worker(handle: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl+C
    freeze_imported_objects()
    configure_logging()
    channel = ParentChannel(_open_connection(handle))
    monitor_parent_process(channel.stop_event)
    try:
        if job := channel.receive_reply():
            worker, arguments = job
            channel.send_message("result", worker(channel, *arguments))
    except Exception as error:
        message = get_user_message(error)
        if message is None:
            logger.exception("Unexpected error in a child process")
            traceback.print_exc()
        channel.send_message("error", message or f"Unexpected error in napari-fedcell ({error!r}).")


if __name__ == "__main__":
    _run_worker(int(sys.argv[1]))

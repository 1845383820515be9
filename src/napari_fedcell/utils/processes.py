"""Child processes that do not outlive their parent, on any operating system."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from napari_fedcell.utils.logs import get_logging_environment

PARENT_PID_VARIABLE = "FEDCELL_PARENT"
SHUTDOWN_TIMEOUT_SECONDS = 3.0
logger = logging.getLogger(__name__)


def start_child_process(
    module: str, *arguments: object, environment: dict[str, str], **popen_options: Any
) -> subprocess.Popen[str]:
    """Run `python -m module`. The module must call `monitor_parent_process`."""
    required_variables = {PARENT_PID_VARIABLE: str(os.getpid()), "PYTHONUTF8": "1"}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | get_logging_environment() | environment | required_variables,
        encoding="utf-8",
        errors="replace",
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        **popen_options,
    )
    logger.info("Started %s as process %d", module, child.pid)  # arguments may contain an invite
    return child


def monitor_parent_process(stop_event: threading.Event) -> None:
    """When the parent exits, set `stop_event`, and exit after `SHUTDOWN_TIMEOUT_SECONDS` at the latest."""

    def wait_for_parent(pid: int) -> None:
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            # `Process.wait` does not return while the parent is a zombie.
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        stop_event.set()
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(1)

    if pid := os.environ.pop(PARENT_PID_VARIABLE, None):
        threading.Thread(target=wait_for_parent, args=(int(pid),), daemon=True).start()


def terminate_child_process(child: subprocess.Popen[str]) -> None:
    child.terminate()
    try:
        child.wait(SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        logger.warning("Killing process %d, which did not exit after SIGTERM", child.pid)
        child.kill()
        child.wait()

"""Running a server in a child process, on loopback."""

import os
import subprocess
import time
from pathlib import Path
from typing import Self

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.utils.processes import start_child_process, terminate_child_process

READY_FILE_VARIABLE = "FEDCELL_READY_FILE"


def notify_parent_process() -> None:
    """Tell the `ServerProcess` that started this server, if any, that the gateway accepts connections."""
    if ready_path := os.environ.pop(READY_FILE_VARIABLE, None):
        Path(ready_path).touch()


class ServerProcess:
    """Runs `fedcell serve DIRECTORY ARGUMENTS`, with its output in the file `log`."""

    def __init__(self, directory: Path, *arguments: object, log: Path) -> None:
        self.state_directory = StateDirectory(directory)
        self._log_path = log
        self._ready_path = log.with_name(f"{log.name}.ready")
        self._ready_path.unlink(missing_ok=True)
        with log.open("w") as log_file:
            self.process = start_child_process(
                "napari_fedcell",
                "serve",
                directory,
                *arguments,
                environment={READY_FILE_VARIABLE: str(self._ready_path)},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )

    def __enter__(self) -> Self:
        """Block until the server accepts connections."""
        try:
            while not self._ready_path.exists():
                self.check_running()
                time.sleep(0.05)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def read_log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise FedcellError(f"The server stopped. {self.read_log()[-1000:].strip()}")

    def close(self) -> None:
        terminate_child_process(self.process)
        self._ready_path.unlink(missing_ok=True)

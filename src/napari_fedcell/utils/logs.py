"""Logging to a rotating file in the data directory. Only entry points configure it, never an import."""

import logging
import os
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

VERBOSE_VARIABLE = "FEDCELL_VERBOSE"
MAX_LOG_BYTES = 1_000_000
LOG_BACKUP_COUNT = 2
FILE_FORMAT = "%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"
CONSOLE_FORMAT = "%(levelname)s %(name)s: %(message)s"


def get_log_path() -> Path:
    from napari_fedcell.utils.storage import get_data_directory  # `--help` starts without pydantic

    return get_data_directory() / "logs" / "fedcell.log"


class SharedFileHandler(RotatingFileHandler):
    """Opens the file for each record, so that any of the processes that share it can rotate it."""

    def __init__(self) -> None:
        super().__init__(
            os.devnull, "a", MAX_LOG_BYTES, LOG_BACKUP_COUNT, "utf-8", delay=True, errors="backslashreplace"
        )

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            path = get_log_path().absolute()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.baseFilename = str(path)
            super().emit(record)
            self.close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record: a full or read-only disk must not print tracebacks."""


def configure_logging(*, verbose: bool = False) -> None:
    """Write the package's records from INFO to the log file. A later call replaces the configuration.

    `verbose`, or FEDCELL_VERBOSE=1, adds DEBUG records and copies all records to standard error.
    """
    verbose = verbose or os.environ.get(VERBOSE_VARIABLE) == "1"
    logger = logging.getLogger("napari_fedcell")
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.propagate = False  # a root handler of napari or Ray would show each record to the user
    logger.handlers = [handler for handler in logger.handlers if handler.name not in ("file", "console")]
    _add_handler(logger, SharedFileHandler(), "file", FILE_FORMAT)
    if verbose:
        _add_handler(logger, logging.StreamHandler(), "console", CONSOLE_FORMAT)


def get_logging_environment() -> dict[str, str]:
    """Return the environment variables that give a child process this process's verbosity."""
    is_verbose = logging.getLogger("napari_fedcell").level == logging.DEBUG
    return {VERBOSE_VARIABLE: "1"} if is_verbose else {}


def _add_handler(logger: logging.Logger, handler: logging.Handler, name: str, record_format: str) -> None:
    handler.name = name
    handler.setFormatter(logging.Formatter(record_format))
    logger.addHandler(handler)

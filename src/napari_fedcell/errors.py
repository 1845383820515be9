"""Errors that front ends show as one message, without a traceback."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class FedcellError(Exception):
    """An error that the user can correct. The message names the file or setting, and the cause."""


class UnsupportedVersionError(FedcellError):
    """A file in a newer format version, which must not be modified."""


class InvalidContentError(FedcellError):
    """A file's content is corrupt or of another type. No other error justifies deleting it."""


class Cancelled(Exception):
    """Raised by a progress callback to stop the work that called it."""


def format_validation_error(error: "ValidationError") -> str:
    """List the invalid fields and their causes on one line."""
    lines = []
    for detail in error.errors():
        field = ".".join(map(str, detail["loc"]))
        cause = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            is_snake_case = re.fullmatch(r"[a-z\d_]+", str(detail["loc"][-1]))
            cause = "there is no such setting" + ("" if is_snake_case else " (names are in lower_case)")
        elif detail["type"] == "union_tag_not_found":
            cause = f"the setting {detail['ctx']['discriminator']} is missing"
        lines.append(f"{field}: {cause}" if field else cause)
    return "; ".join(lines)


def get_user_message(error: BaseException) -> str | None:
    """Return the message of an error that the user can correct, or None for a bug."""
    from pydantic import ValidationError  # `fedcell --help` starts without it

    if isinstance(error, ValidationError):
        return format_validation_error(error)
    if isinstance(error, FedcellError | OSError):
        return str(error)
    return None

"""Parsing user settings from a TOML file or from FIELD=VALUE arguments."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari_fedcell.errors import FedcellError

MAX_TOML_BYTES = 100_000
TOML_SYNTAX_HINT = (
    'Write name = value, with "straight quotes", decimal points, and true or false in lower case.'
)
_NON_ASCII_SPACE = re.compile(r"[^\S\x00-\x7f]|\u200b")


def read_toml(path: Path, description: str) -> dict[str, Any]:
    """Parse a TOML file. Error messages refer to it by `description`."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise FedcellError(
                f"{path} is larger than {MAX_TOML_BYTES:,} bytes, so it is not a {description}."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FedcellError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FedcellError(
            f"The {description} {path} is not plain text in UTF-8. Save it as that."
        ) from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = _get_syntax_hint(text)
        raise FedcellError(f"The {description} {path} is not TOML: {error}. {hint}") from error


def _get_syntax_hint(text: str) -> str:
    """Text that is copied from a web page or an email has spaces that look valid, and are not."""
    for number, line in enumerate(text.split("\n"), 1):
        if space := _NON_ASCII_SPACE.search(re.sub(r"\".*?\"|'.*?'|#.*", "", line)):
            return f"Line {number} has the character U+{ord(space[0]):04X}. Replace it by an ordinary space."
    return TOML_SYNTAX_HINT


def apply_overrides(fields: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return `fields` with each `FIELD=VALUE` override applied."""
    for override in overrides:
        field, equals, value = override.partition("=")
        # A shell removes quotes, so a value that is not a number, list, table or boolean is a string.
        if not re.fullmatch(r"\s*(true|false|[-+\d.e_]+|[\[{\"'].*)\s*", value):
            value = f"'''{value.strip()}'''"
        try:
            fields = merge_settings(fields, tomllib.loads(f"{field}{equals}{value}"))
        except (ValueError, RecursionError) as error:
            raise FedcellError(f"'{override}' is not a setting such as steps=500 or seeds=[0,1].") from error
    return fields


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    tables = {
        key for key in overrides if isinstance(overrides[key], dict) and isinstance(base.get(key), dict)
    }
    return base | overrides | {key: merge_settings(base[key], overrides[key]) for key in tables}

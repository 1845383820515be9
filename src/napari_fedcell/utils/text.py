"""Formatting and sanitising text for users."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

SCORE_TITLES = {"ap50": "AP50", "dice": "Dice", "accuracy": "accuracy", "pq": "PQ", "ap75": "AP75"}


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_name_list(names: Sequence[str], max_count: int = 3) -> str:
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )


def format_settings(settings: Mapping[str, Any]) -> str:
    return "; ".join(
        f"{name} {', '.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in settings.items()
    )


def format_primary_score(scores: Mapping[Any, float], digits: int = 2) -> str:
    """Format the primary metric of any task, such as "AP50 0.81". Empty without scores."""
    texts = (f"{title} {scores[name]:.{digits}f}" for name, title in SCORE_TITLES.items() if name in scores)
    return next(texts, "")


def normalise_name(name: str) -> str:
    """Fold case and Unicode normalisation, as the file systems of Windows and macOS do."""
    return unicodedata.normalize("NFC", name).casefold()


def sanitise_text(text: str, max_length: int = 400) -> str:
    """Truncate untrusted text and replace its control characters, for one line of a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:max_length])


def escape_surrogates(text: object) -> str:
    """Make a path or name encodable as UTF-8, even if the file system returned invalid bytes."""
    return str(text).encode(errors="backslashreplace").decode()

"""Suggesting a pattern from image names."""

import re
from collections.abc import Sequence

from napari_fedcell.measurement.design.pattern import parse_pattern
from napari_fedcell.measurement.design.wells import find_wells, normalise_well
from napari_fedcell.utils.naming import find_unused_name

_NUMBERED_FIELDS = {
    "replicate": r"(bio)?rep(licate|eat)?|r|n|exp(eriment)?|run",
    "plate": r"p(late)?",
    "field": r"f(ield|ov|ld)?|s(ite)?|pos(ition)?|xy|im(g|age)?|",
    "time": r"t|d(ay)?|week",
}


def suggest_pattern(names: Sequence[str]) -> str | None:
    """A pattern that matches all `names`; None if no part of them looks like a condition or a well."""
    if len(set(names)) < 2:
        return None
    separator = max("_- ", key=lambda character: min(name.count(character) for name in names))
    separator = "_" if all("_" in name for name in names) else separator
    # Extra separators go to the first part, since a condition often has several words.
    split_count = min(name.count(separator) for name in names)
    columns = zip(*(name.rsplit(separator, split_count) for name in names), strict=True)
    wells = list(find_wells(dict(zip(map(str, range(len(names))), names, strict=True))).values())
    fields: list[str] = []
    parts = []
    for tokens in columns:
        prefix, field = _classify_tokens(tokens, wells)
        if field:
            field = "factor" if field == "condition" and field in fields else field
            fields.append(find_unused_name(field, fields.__contains__, "{name}{number}"))
        parts.append(f"{prefix}{{{fields[-1]}}}" if field else prefix)
    if not {"condition", "well"} & set(fields):
        return None
    template = separator.join(parts)
    return template if all(map(parse_pattern(template).match_path, names)) else None


def _classify_tokens(tokens: Sequence[str], wells: list[str]) -> tuple[str, str]:
    """The literal prefix and the field name for one part of all names. A constant part has no field."""
    if len(set(tokens)) == 1:
        return "*" if set(tokens[0]) & set("{}") else tokens[0], ""
    prefixes = {token.rstrip("0123456789") for token in tokens}
    if len(prefixes) == 1 and all(token[-1:].isdecimal() for token in tokens):
        prefix = prefixes.pop()
        for field, expression in _NUMBERED_FIELDS.items():
            if re.fullmatch(expression, prefix, re.IGNORECASE):
                return prefix, field
    return "", "well" if list(map(normalise_well, tokens)) == wells else "condition"

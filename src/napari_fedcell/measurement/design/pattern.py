"""Templates such as "{condition}_rep{replicate}_{field}", which read an image's design from its path."""

import re
from dataclasses import dataclass
from functools import cached_property

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import IMAGE_SUFFIXES
from napari_fedcell.measurement.design.wells import WELL_EXPRESSION

SEPARATORS = "_-. "

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}|\*")
_FILE_ENDING = re.compile(
    rf"(_img|_masks)?(\.ome)?({'|'.join(map(re.escape, IMAGE_SUFFIXES))})?$", re.IGNORECASE
)


@dataclass(frozen=True)
class PathPattern:
    """`literals` are the texts around `fields`, so there is one more of them. A wildcard's field is ""."""

    literals: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def directory_count(self) -> int:
        return "".join(self.literals).count("/")

    def match_path(self, path: str) -> re.Match[str] | None:
        """Match the last components of `path`. The groups correspond to `fields`."""
        start = len(path) - len("/".join(path.split("/")[-self.directory_count - 1 :]))
        matches = (expression.fullmatch(path, start) for expression in self._expressions)
        return next(filter(None, matches), None)

    def parse_path(self, path: str) -> dict[str, str] | None:
        """The value of each named field; None if `path` does not match."""
        match = self.match_path(path)
        if match is None:
            return None
        return {name: value for name, value in zip(self.fields, match.groups(), strict=True) if name}

    @cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        """In order of preference: no field contains a separator; a name may; a condition may; any may."""
        tiers = [(), ("", "name", "image"), ("", "condition"), self.fields]
        return [self._compile_expression(names) for names in tiers]

    def _compile_expression(self, unrestricted_fields: tuple[str, ...]) -> re.Pattern[str]:
        separators = re.escape("".join(set("".join(self.literals)) & set(SEPARATORS)))
        parts = [re.escape(self.literals[0])]
        for name, literal in zip(self.fields, self.literals[1:], strict=True):
            excluded = "" if name in unrestricted_fields and name != "channel" else separators
            expression = f"[^/{excluded}]+?" if name else f"[^/{excluded}]*?"
            parts.append(f"({WELL_EXPRESSION if name == 'well' else expression}){re.escape(literal)}")
        return re.compile("".join(parts), re.IGNORECASE)


def parse_pattern(template: str) -> PathPattern:
    """Raise FedcellError unless `template` has distinct, well-formed fields."""
    parts = _PLACEHOLDER.split(_FILE_ENDING.sub("", template.strip().replace("\\", "/"), count=1))
    literals = tuple(parts[::2])
    fields = tuple((name or "").strip().lower() for name in parts[1::2])
    names = [name for name in fields if name]
    if not names or set("{}") & set("".join(literals)) or not all(name.isidentifier() for name in names):
        raise FedcellError(
            f"The pattern '{template}' needs field names in braces, made of letters, digits and underscores, "
            "such as '{condition}_rep{replicate}_{field}'."
        )
    if len(set(names)) < len(names):
        raise FedcellError(f"The pattern '{template}' repeats a field. Write * for text that is ignored.")
    return PathPattern(literals, fields)

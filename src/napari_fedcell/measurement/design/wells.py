"""Well names: their spellings, and finding them in file names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from string import ascii_uppercase

ROW_NAMES = (*ascii_uppercase, "AA", "AB", "AC", "AD", "AE", "AF")
MAX_COLUMN_NUMBER = 48
WELL_EXPRESSION = r"(?:r\d{1,2}c\d{1,2}|(?:[a-z]|a[a-f])(?: ?- ?|[ /])?\d{1,3})"

_WELL_TOKEN = re.compile(
    r"(?:(?<![a-z\d])|(?<=well))(?:r\d\dc\d\d|(?:[a-z]|a[a-f])(?: - |-)?\d{1,2}(?![a-z\d]))", re.IGNORECASE
)


def normalise_well(text: str) -> str | None:
    """ "B02" for "B2", "b02", "B - 2" or "r02c02"; None for text that is not a well."""
    if not re.fullmatch(WELL_EXPRESSION, text.strip(), re.IGNORECASE):
        return None
    *row_number, column = map(int, re.findall(r"\d+", text))
    row_index = row_number[0] - 1 if row_number else ROW_NAMES.index(re.sub("[^A-Z]", "", text.upper()))
    is_on_plate = 0 <= row_index < len(ROW_NAMES) and 1 <= column <= MAX_COLUMN_NUMBER
    return f"{ROW_NAMES[row_index]}{column:02}" if is_on_plate else None


def find_wells(paths: Mapping[str, str]) -> dict[str, str]:
    """The well in each path that has one, by the path's key.

    A field such as "f1" or a plate such as "P1" also reads as a well. The preferred token is one whose row
    varies between the paths, then one with two digits, then one in upper case, then the first.
    """
    tokens = {key: list(filter(normalise_well, _WELL_TOKEN.findall(path))) for key, path in paths.items()}
    rows = defaultdict(set)
    for candidates in tokens.values():
        for index, token in enumerate(candidates):
            rows[len(candidates), index].add(str(normalise_well(token))[:-2])

    def select_well(candidates: list[str]) -> str:
        ranks = [
            (len(rows[len(candidates), index]) > 1, token[-2].isdigit(), token.isupper())
            for index, token in enumerate(candidates)
        ]
        return str(normalise_well(candidates[ranks.index(max(ranks))]))

    return {key: select_well(candidates) for key, candidates in tokens.items() if candidates}

"""Choosing a name that does not collide with an existing one."""

import itertools
from collections.abc import Callable


def find_unused_name(name: str, is_used: Callable[[str], bool], pattern: str = "{name}-{number}") -> str:
    """Return `name` if it is unused, or else `pattern` with the lowest unused number from 2."""
    numbered_names = (pattern.format(name=name, number=number) for number in itertools.count(2))
    return next(itertools.filterfalse(is_used, itertools.chain([name], numbered_names)))

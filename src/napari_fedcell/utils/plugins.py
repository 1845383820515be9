"""Extensions that other installed packages register as entry points."""

import logging
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import TypeVar

PluginT = TypeVar("PluginT")
logger = logging.getLogger(__name__)


def load_plugins(
    group: str, built_in: Mapping[str, PluginT], is_valid: Callable[[object], bool]
) -> dict[str, PluginT]:
    """`built_in`, then the objects of the entry point `group` by name.

    An invalid entry point is logged and skipped, so that one broken package does not stop every command.
    """
    plugins = dict(built_in)
    for entry_point in sorted(entry_points(group=group), key=lambda entry_point: entry_point.name):
        try:
            if entry_point.name in plugins:
                raise ValueError("the name is already registered")
            plugin = entry_point.load()
            if not is_valid(plugin):
                raise TypeError(f"{entry_point.value} is not a valid member of this group")
        except Exception as error:
            logger.warning("Skipped the entry point '%s' of %s: %s", entry_point.name, group, error)
        else:
            plugins[entry_point.name] = plugin
    return plugins

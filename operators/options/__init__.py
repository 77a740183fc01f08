"""How an option is declared, once for Python, the command line and job files; and the groups that operators take.

Nothing here loads a heavy library, since `--help` reads it all.
"""

from .checks import is_whole_number, listed, whole_number
from .declaration import Argument, Flag, KeyValues, OptionGroup, Switch, declared, method_takes, takes
from .kinds import ColumnPatterns, Ids, PerColumn, Place, Size, StorageOptions, Time, UserCode, View

__all__ = [
    "Argument",
    "ColumnPatterns",
    "Flag",
    "Ids",
    "KeyValues",
    "OptionGroup",
    "PerColumn",
    "Place",
    "Size",
    "StorageOptions",
    "Switch",
    "Time",
    "UserCode",
    "View",
    "declared",
    "is_whole_number",
    "listed",
    "method_takes",
    "takes",
    "whole_number",
]

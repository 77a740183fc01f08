"""How an option is declared, once for Python, the command line and job files; and the groups that operators take.

Nothing here loads a heavy library, since `--help` reads it all.
"""

from .checks import is_whole_number, listed, whole_number
from .declaration import Argument, Flag, KeyValues, OptionGroup, Switch, declared, method_takes, takes
from .kinds import ColumnPatterns, CorpusView, Ids, PerColumn, Place, Size, StorageOptions, Time, UserCode

__all__ = [
    "Argument",
    "ColumnPatterns",
    "CorpusView",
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
    "declared",
    "is_whole_number",
    "listed",
    "method_takes",
    "takes",
    "whole_number",
]

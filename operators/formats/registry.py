"""The formats that `convert` knows: those built in, and those of the `rollmill.formats` entry points."""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from ..errors import UsageError, UserCodeError, describe
from .source import Source

# In order of detection: a format comes before any looser one that would also accept its files.
_BUILT_IN = {
    "rollmill": ".corpus:CorpusSource",
    "lerobot": ".lerobot:LeRobotSource",
    "rlds": ".rlds:RldsSource",
    "unienv": ".unienv:UnienvSource",
    "minari": ".minari:MinariSource",
    "preference": ".preference:PreferenceSource",
    "replay-buffer": ".replay_buffer:ReplayBufferSource",
    "robomimic": ".robomimic:RobomimicSource",
    "aloha": ".aloha:AlohaSource",
    "d4rl": ".d4rl:D4rlSource",
    "rcs": ".rcs:RcsSource",
}


@cache
def _plugins() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="rollmill.formats")}


def format_names() -> list[str]:
    """Plug-ins come first, since one may refine a format that is built in."""
    return list(_plugins() | _BUILT_IN)


def load_format(name: str) -> type[Source]:
    home = _plugins().get(name) or _BUILT_IN.get(name)
    if home is None:
        raise UsageError(f"Unknown format {name!r}. Expected one of {', '.join(format_names())}.")
    module, _, attribute = home.partition(":")
    try:
        source: type[Source] = getattr(import_module(module, __package__), attribute)
    except Exception as error:
        raise UserCodeError(f"Cannot load format {name!r} from {home}: {describe(error)}. Reinstall it.") from error
    return source

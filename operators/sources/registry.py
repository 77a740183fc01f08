"""The formats that `convert` knows: those built in, and those of the `rollmill.formats` entry points."""

from ..errors import UserCodeError
from ..plugins import Registry
from ..user_code import loading
from .source import Source

# In order of detection: a format comes before any looser one that would also accept its files.
_BUILT_IN = {
    "rollmill": ".corpus:CorpusSource",
    "lerobot": ".lerobot:LeRobotSource",
    "rlds": ".rlds.source:RldsSource",
    "unienv": ".unienv:UnienvSource",
    "minari": ".minari.source:MinariSource",
    "maniskill": ".layouts.maniskill:ManiSkillSource",
    "droid": ".layouts.droid:DroidSource",
    "agibot": ".layouts.agibot:AgibotSource",
    "calvin": ".layouts.calvin:CalvinSource",
    "rllib": ".layouts.rllib:RllibSource",
    "preference": ".preference:PreferenceSource",
    "replay-buffer": ".replay_buffer:ReplayBufferSource",
    "robomimic": ".robomimic:RobomimicSource",
    "aloha": ".aloha:AlohaSource",
    "d4rl": ".d4rl:D4rlSource",
    "rcs": ".rcs.source:RcsSource",
    "ogbench": ".layouts.npz:OgbenchSource",
    "npz-episodes": ".layouts.npz:NpzEpisodesSource",
    "npz": ".layouts.npz:FlatNpzSource",
    "ros": ".ros.source:RosSource",
}

_SOURCES: Registry[Source] = Registry("rollmill.formats", __package__, _BUILT_IN)
format_names = _SOURCES.names

MAPPING = "mapping"  # The format of files that a user's mapping describes. It is never detected.
_UNDETECTED: Registry[Source] = Registry("", __package__, {MAPPING: ".mapping.source:MappedSource"})


def is_user_code(format: str | None) -> bool:
    """Whether a format is named as `module:Class`."""
    return ":" in (format or "")


def load_format(name: str, folder: str | None = None) -> type[Source]:
    """`folder` is where the module of a `module:Class` is looked for, if it is not installed."""
    if name == MAPPING:
        return _UNDETECTED.load(name)
    if not is_user_code(name):
        return _SOURCES.load(name)
    found = loading.load(name, "format", folder)
    if not (isinstance(found, type) and issubclass(found, Source)):
        raise UserCodeError(f"Expected the format {name!r} to be a subclass of rollmill.formats.Source.")
    return found

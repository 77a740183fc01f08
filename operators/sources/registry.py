"""The formats that `convert` knows: those built in, and those of the `rollmill.formats` entry points."""

from ..plugins import Registry
from .source import Source

# In order of detection: a format comes before any looser one that would also accept its files.
_BUILT_IN = {
    "rollmill": ".corpus:CorpusSource",
    "lerobot": ".lerobot:LeRobotSource",
    "rlds": ".rlds.source:RldsSource",
    "unienv": ".unienv:UnienvSource",
    "minari": ".minari.source:MinariSource",
    "preference": ".preference:PreferenceSource",
    "replay-buffer": ".replay_buffer:ReplayBufferSource",
    "robomimic": ".robomimic:RobomimicSource",
    "aloha": ".aloha:AlohaSource",
    "d4rl": ".d4rl:D4rlSource",
    "rcs": ".rcs.source:RcsSource",
}

_SOURCES: Registry[Source] = Registry("rollmill.formats", __package__, _BUILT_IN)
format_names = _SOURCES.names
load_format = _SOURCES.load

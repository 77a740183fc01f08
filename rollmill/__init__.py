"""Collect, convert and maintain robot-learning and offline-RL data.

Names load on first use, so that importing rollmill costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import errors as errors
from .pipelines.jobs import JOBS as _JOBS

if TYPE_CHECKING:
    from . import exports as exports
    from . import formats as formats
    from . import rotations as rotations
    from .corpus import Corpus as Corpus
    from .corpus import open as open
    from .dataset import Dataset as Dataset
    from .operators.corpus.reading.episode import Episode as Episode
    from .operators.envs.policy import PolicyOutput as PolicyOutput
    from .operators.errors import RollmillError as RollmillError
    from .operators.mixing.dataset import Mix as Mix
    from .operators.mixing.dataset import mix as mix
    from .operators.mixing.options import Part as Part
    from .operators.recording.recorder import Recorder as Recorder
    from .operators.recording.vector import VectorRecorder as VectorRecorder
    from .operators.recording.writer import Writer as Writer
    from .operators.training.normalizer import Normalizer as Normalizer
    from .operators.training.sampling.hindsight import Hindsight as Hindsight
    from .pipelines.annotate import annotate as annotate
    from .pipelines.card import card as card
    from .pipelines.collect import collect as collect
    from .pipelines.convert import convert as convert
    from .pipelines.convert.scan import scan as scan
    from .pipelines.diff import diff as diff
    from .pipelines.doctor import doctor as doctor
    from .pipelines.editing.delete import delete as delete
    from .pipelines.editing.edit import edit as edit
    from .pipelines.editing.relabel import relabel as relabel
    from .pipelines.editing.single_edits import amend as amend
    from .pipelines.editing.single_edits import capacity as capacity
    from .pipelines.editing.single_edits import cut as cut
    from .pipelines.editing.single_edits import drop as drop
    from .pipelines.editing.single_edits import remove as remove
    from .pipelines.editing.single_edits import rename as rename
    from .pipelines.editing.trim import trim as trim
    from .pipelines.evaluation import report as report
    from .pipelines.export import export as export
    from .pipelines.gc import gc as gc
    from .pipelines.info import info as info
    from .pipelines.jobfile import run as run
    from .pipelines.lint import lint as lint
    from .pipelines.log import log as log
    from .pipelines.optimize import optimize as optimize
    from .pipelines.query import query as query
    from .pipelines.rechunk import rechunk as rechunk
    from .pipelines.replay import replay as replay
    from .pipelines.stats import stats as stats
    from .pipelines.status import status as status
    from .pipelines.verify import verify as verify
    from .pipelines.versions import rollback as rollback
    from .pipelines.versions import tag as tag

__version__ = "0.2.0"

_HOMES = {
    "Corpus": ".corpus",
    "Dataset": ".dataset",
    "Episode": ".operators.corpus.reading.episode",
    "PolicyOutput": ".operators.envs.policy",
    "Recorder": ".operators.recording.recorder",
    "Hindsight": ".operators.training.sampling.hindsight",
    "Mix": ".operators.mixing.dataset",
    "Part": ".operators.mixing.options",
    "Normalizer": ".operators.training.normalizer",
    "RollmillError": ".operators.errors",
    "VectorRecorder": ".operators.recording.vector",
    "Writer": ".operators.recording.writer",
    "edit": ".pipelines.editing.edit",
    "mix": ".operators.mixing.dataset",
    "open": ".corpus",
    **{name: f".pipelines{job.module}" for name, job in _JOBS.items()},
}
__all__ = ["errors", "exports", "formats", "rotations", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("exports", "formats", "rotations"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'rollmill' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)

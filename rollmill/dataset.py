"""A named group of episodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .operators.corpus.index.code_settings import without_code
from .operators.corpus.index.datasets import DatasetEntry, DatasetRecord
from .operators.corpus.index.index import Index
from .operators.corpus.index.schemas import SOURCE_PAIRS, STANDSTILL

if TYPE_CHECKING:
    import gymnasium

    from .operators.options import UserCode


class Dataset:
    """What a corpus knows about one of its datasets. `corpus.select("dataset = '…'")` gives its episodes."""

    def __init__(self, index: Index, entry: DatasetEntry) -> None:
        self._index, self._entry = index, entry
        self.name = entry.name
        self.source = entry.source  # Where it was converted from.

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}>"

    @cached_property
    def _record(self) -> DatasetRecord:
        return self._entry.record(self._index.store)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._record.metadata

    @property
    def settings(self) -> dict[str, Any]:
        """The options of the job that made it, which a job must repeat to add to it."""
        return without_code(self._record.settings)

    @property
    def receipt(self) -> dict[str, Any] | None:
        """The account of the latest job that added to it."""
        report = self._index.run(self._entry.id)
        if report:
            report.pop(SOURCE_PAIRS, None)
            report.pop(STANDSTILL, None)
        return report

    @property
    def fps(self) -> float | None:
        """Steps a second, where known."""
        return self.metadata.get("fps")

    @property
    def observation_space(self) -> gymnasium.Space[Any] | None:
        return self._space("observation_space")

    @property
    def action_space(self) -> gymnasium.Space[Any] | None:
        return self._space("action_space")

    def _space(self, key: str) -> gymnasium.Space[Any] | None:
        from .operators.model.spaces import space_from_plain

        plain = self.metadata.get(key)
        if not isinstance(plain, dict):
            return None
        return space_from_plain(plain)

    def make_env(
        self, env: UserCode | None = None, *, wrappers: Sequence[UserCode] | None = None, **kwargs: Any
    ) -> gymnasium.Env[Any, Any]:
        """The environment that the episodes came from, with `kwargs` on top of the stored arguments.

        Nothing that the corpus names is imported: first import the modules that register the environment and define
        its wrappers, or name those as `env` and `wrappers`.
        """
        from .operators.envs.rebuild import rebuild

        return rebuild(self.metadata, self.settings, env, wrappers, kwargs)

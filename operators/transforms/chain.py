"""All the transforms asked for, applied in one fixed order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Self

from ..errors import EpisodeError, UsageError
from ..model.columns import Column, ColumnLike, as_column
from ..model.episode import EpisodeData
from ..model.json_values import to_plain
from ..model.patterns import ALL, matches, parse_rules, rule_for
from ..model.roles import Roles
from ..model.schema import check_names, is_under
from ..model.subscripts import Subscript
from ..options import UserCode, declared, is_whole_number, listed
from ..options.transforms import TransformOptions
from ..user_code.loading import hide_secrets
from . import steps
from .changes import Changes, ColumnChange
from .edit import Chosen, ColumnTransform, Subject
from .pictures import Channels, Crop, Flip, Resize
from .user import UserTransform, load_transforms
from .values import Cast, Rotate

# In the order that they apply. A cast comes before the resize, whose blended values would not be whole.
_EDITS: dict[str, type[ColumnTransform]] = {
    "channels": Channels,
    "crop": Crop,
    "rotation": Rotate,
    "cast": Cast,
    "resize": Resize,
    "flip": Flip,
}
_MOST_REPEATS = 100
_SPACES = {"observation_space": "observation", "action_space": "action"}


@dataclass(frozen=True)
class Transforms:
    """What `TransformOptions` ask for, checked and ready to apply to episodes."""

    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    edits: dict[str, dict[str, ColumnTransform]] = field(default_factory=dict)  # By option, then by pattern.
    rename: dict[str, str] = field(default_factory=dict)
    shift_actions: int = 0
    subsample: int = 1
    resample: tuple[float | None, float] | None = None  # From a rate, if it is stated, to another.
    relative: tuple[Subscript, ...] = ()
    functions: tuple[UserTransform, ...] = ()
    function_kwargs: dict[str, Any] = field(default_factory=dict)
    function_version: str | None = None
    dataset: str = field(default="", compare=False)
    source_fps: float | None = field(default=None, compare=False)
    roles: Roles = field(default_factory=Roles, compare=False)  # By the names that columns are stored under.

    @classmethod
    def parse(cls, options: TransformOptions) -> Self:
        """Read users' options. The user's code is imported now, so that a slip shows at once."""
        shift_actions, subsample, rename = options.shift_actions, options.subsample, options.rename
        if shift_actions is not None and not is_whole_number(shift_actions, None):
            raise UsageError(f"Expected to shift actions by a whole number of steps, found {shift_actions!r}.")
        if subsample is not None and not is_whole_number(subsample, 1):
            raise UsageError(f"Expected to subsample by a whole number from 1 up, found {subsample!r}.")
        names = parse_rules(rename, str)
        if ALL in names or not all(names.values()):
            raise UsageError(f"Expected each rename as OLD=NEW, with the names of columns or groups; found {rename!r}.")
        resample = None
        if options.resample is not None:
            resample = steps.parse_rates(options.resample)
        if resample and subsample is not None:
            raise UsageError("Expected either --resample or --subsample.")
        if options.relative and not (resample or subsample):
            raise UsageError("--relative says what --resample or --subsample adds up. Give one of them.")
        kwargs = dict(options.transform_kwargs or {})
        functions = load_transforms(listed(options.transform), kwargs)
        version = None
        if options.transform_version is not None:
            version = str(options.transform_version)
        if version is not None and not functions:
            raise UsageError("--transform-version is the version of your function. Give that with --transform.")
        rules = {name: parse_rules(_by_pattern(getattr(options, name)), edit.parse) for name, edit in _EDITS.items()}
        return cls(
            keep=tuple(sorted(map(str, listed(options.keep)))),
            drop=tuple(sorted(map(str, listed(options.drop)))),
            edits={option: patterns for option, patterns in rules.items() if patterns},
            rename=names,
            shift_actions=int(shift_actions or 0),
            subsample=int(subsample or 1),
            resample=resample,
            relative=tuple(sorted((Subscript.parse(str(text)) for text in listed(options.relative)), key=str)),
            functions=functions,
            function_kwargs=kwargs,
            function_version=version,
        )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], code: Sequence[UserCode]) -> Self:
        """The transforms that `settings` came from. The caller gives the code, since stored names are never run."""
        unknown = settings.keys() - {option.name for option in declared(TransformOptions)}
        if unknown:
            raise UsageError(f"The transform {min(unknown)!r} is unknown to this version of rollmill. Upgrade it.")
        return cls.parse(TransformOptions(**{**settings, "transform": code}))

    @property
    def settings(self) -> dict[str, Any]:
        """The options as plain values, equal for options that mean the same. Empty if nothing is to be done."""
        settings = {
            "keep": list(self.keep),
            "drop": list(self.drop),
            **{option: [f"{p}={edit}" for p, edit in rules.items()] for option, rules in self.edits.items()},
            "rename": sorted(f"{old}={new}" for old, new in self.rename.items()),
            "shift_actions": self.shift_actions,
            "subsample": self.subsample,
            "transform": list(map(str, self.functions)),
            "resample": ":".join(f"{rate:.9g}" for rate in self.resample or () if rate),
            "relative": list(map(str, self.relative)),
            "transform_kwargs": hide_secrets(to_plain(self.function_kwargs), ""),
            "transform_version": self.function_version,
        }
        if self.subsample == 1:
            del settings["subsample"]
        return {name: value for name, value in settings.items() if value}

    def for_dataset(self, name: str, source_fps: object, roles: Roles) -> Self:
        """The same transforms, with what they need to know of the dataset that they are applied to."""
        known = replace(self, dataset=name, roles=roles)
        if isinstance(source_fps, int | float) and 0 < source_fps < math.inf:
            known = replace(known, source_fps=source_fps)
        return known

    @property
    def _old_fps(self) -> float | None:
        return (self.resample and self.resample[0]) or self.source_fps

    @property
    def fps(self) -> float | None:
        """The rate of the steps that are stored, if it is known."""
        if self.resample:
            return self.resample[1]
        if self._old_fps and self.subsample > 1:
            return self._old_fps / self.subsample
        return self._old_fps

    @property
    def every(self) -> Fraction:
        """How many of the source's steps make one."""
        if not self.resample:
            return Fraction(self.subsample)
        if not self._old_fps:
            raise UsageError(
                f"The source of {self.dataset!r} does not say its rate. State it, as in --resample 30:{self.fps:g}."
            )
        every = Fraction(self._old_fps / self.resample[1]).limit_denominator(100_000)
        if not 1 / _MOST_REPEATS <= every <= 10**6:
            raise UsageError(
                f"Cannot resample from {self._old_fps:g} to {self.fps:g} steps a second. Check both rates."
            )
        return every

    def apply(self, episode: EpisodeData, changes: Changes) -> list[EpisodeData]:
        """What is to be stored of an episode, with what was done added to `changes`. It may raise `Dropped`.

        One episode keeps the key, and several have those of pieces.
        """
        if self == _NOTHING:
            return [episode]
        own = Changes.none(episode.columns)
        try:
            results = [self._built_in(episode, own)]
            results[0].check_rows()
            for function in self.functions:
                results = function.apply(results, own, self.dataset, self.fps)
            return results
        finally:
            changes.merge(own)

    def _built_in(self, original: EpisodeData, changes: Changes) -> EpisodeData:
        episode = replace(original, columns=self._new_columns(original, changes))
        if self.rename:
            check_names(episode.columns)
            episode.check_rows()
        texts = original.metadata.get("index_texts")  # What LeRobot's numbers stand for, by column.
        if isinstance(texts, dict):
            kept = {change.name: texts[name] for name, change in changes.columns.items() if name in texts}
            kept.pop(None, None)
            episode.metadata = original.metadata | {"index_texts": kept}
        if self.shift_actions:
            steps.shift_actions(episode, self.shift_actions, changes)
        if self.every != 1:
            steps.resample(episode, self.every, self.relative, changes)
        _keep_outcome(original, episode)
        _note_decoded(original, episode, changes)
        return episode

    def _new_columns(self, original: EpisodeData, changes: Changes) -> dict[str, ColumnLike]:
        """The columns that stay, renamed and edited."""
        columns: dict[str, ColumnLike] = {}
        for name, column in original.columns.items():
            why = self._reason_to_drop(name, changes)
            if why:
                changes.columns[name] = ColumnChange(None, [why])
                continue
            new_name = self._new_name(name, column, changes)
            if new_name in columns:
                raise EpisodeError(f"After --rename, two columns would be called {new_name!r}. Drop or rename one.")
            if self.edits:
                column = self._edited(name, new_name, column, changes)
            columns[new_name] = column
        if not columns and original.columns:
            raise EpisodeError(f"--keep and --drop leave none of its columns: {', '.join(original.columns)}.")
        return columns

    def _reason_to_drop(self, name: str, changes: Changes) -> str | None:
        keeps = [f"--keep {pattern}" for pattern in self.keep if matches(name, pattern)]
        drops = [f"--drop {pattern}" for pattern in self.drop if matches(name, pattern)]
        changes.matched.update(keeps, drops)
        if drops:
            return drops[0]
        if self.keep and not keeps:
            return "not in --keep"
        return None

    def _new_name(self, name: str, column: ColumnLike, changes: Changes) -> str:
        old = max((old for old in self.rename if is_under(name, old)), key=len, default=None)
        if old is None:
            return name
        new_name = changes.columns[name].name = self.rename[old] + name[len(old) :]
        changes.matched.add(f"--rename {old}")
        type = as_column(column).type
        if Roles().must_stay_exact(name, type) and self.roles.of(new_name, type) is None:
            changes.warnings.append(f"{new_name!r} no longer looks like depth or a mask, so --images applies to it.")
        return new_name

    def _edited(self, name: str, new_name: str, values: ColumnLike, changes: Changes) -> ColumnLike:
        column = original = as_column(values)
        role = self.roles.of(new_name, column.type) or Roles().of(name, column.type)
        subject, change = Subject(name, new_name, column.type, role), changes.columns[name]
        for option, rules in self.edits.items():
            pattern = rule_for(name, {pattern: pattern for pattern in rules})
            if pattern is None:
                continue
            chosen = {name: Chosen.BY_NAME, ALL: Chosen.BY_DEFAULT}.get(pattern, Chosen.BY_PATTERN)
            if rules[pattern].suits(subject, column, chosen):
                changes.matched |= {f"--{option} {p}" for p in rules if matches(name, p)}
                column, how = rules[pattern].apply(subject, column)
                if how:
                    change.notes.append(how)
                    change.has_new_values = True
            elif chosen is Chosen.BY_NAME and len(column):
                raise EpisodeError(f"{name!r} is {column.type}, which --{option} {rules[pattern]} does not apply to.")
        if column is original:
            return values
        return column

    def warnings(self, changes: Changes) -> Iterator[str]:
        options = {"keep": self.keep, "drop": self.drop, **self.edits, "rename": self.rename}
        options["relative"] = tuple(map(str, self.relative))
        yield from changes.unmatched((f"--{option}", p) for option, patterns in options.items() for p in patterns)
        yield from changes.warnings
        if changes.columns and not self.relative and self.every != 1:
            yield "A new step has the action of its first old one. Relative actions are not added up: see --relative."

    def dataset_metadata(self, metadata: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
        """A source's metadata, where what no longer describes the columns is renamed `source_…`."""
        result = dict(metadata)
        if (self.resample or self.subsample > 1) and self.fps:
            result |= {"source_fps": self._old_fps, "fps": self.fps}
        if "rotation" in self.edits and "modality" in result:  # GR00T's, which names slices of each vector.
            result["source_modality"] = result.pop("modality")
        if self != _NOTHING and "codebase_version" in result and isinstance(result.get("features"), dict):
            features = result.pop("features")
            if changes.columns:  # Otherwise no episode was read, and what an earlier run stored has to stand.
                result["features"] = {key: self._followed(feature, changes) for key, feature in features.items()}
        touched = self._touched(changes)
        for key, group in _SPACES.items():
            if self != _NOTHING and not changes.columns:
                result.pop(key, None)  # No episode was read, so what an earlier run stored has to stand.
            elif key in result and any(is_under(name, group) for name in touched):
                result[f"source_{key}"] = result.pop(key)
        return result

    def _touched(self, changes: Changes) -> list[str]:
        """The old and new names of the columns that a space may no longer describe."""
        names = list(changes.added)
        for name, change in changes.columns.items():
            may_be_retyped = self.functions or any(rule_for(name, rules) for rules in self.edits.values())
            if change.name != name or (change.has_new_values and may_be_retyped):
                names += [name, change.name or name]
        return names

    def _followed(self, feature: dict[str, Any], changes: Changes) -> dict[str, Any]:
        """A LeRobot feature's description, with where its column went and whether its entries may mean other things."""
        name = feature.get("renamed_to", feature.get("column"))
        if name not in changes.columns:
            return feature
        change, feature = changes.columns[name], dict(feature)
        if change.name != name:
            feature["renamed_to"] = change.name  # None once it is dropped.
        is_rotated = change.has_new_values and rule_for(name, self.edits.get("rotation", {})) is not None
        if is_rotated or change.is_by_user_code:
            feature["rewritten"] = True
        return feature

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Where a range of steps lies afterwards."""
        start, stop = (max(0, step - abs(self.shift_actions)) for step in (start, stop))
        return math.floor(start / self.every), math.ceil(stop / self.every)


_NOTHING = Transforms()


def _keep_outcome(original: EpisodeData, episode: EpisodeData) -> None:
    """How the episode went is still true when the rows that told it are gone."""
    success = original.is_success()
    if success is not None and episode.is_success() != success:
        episode.success = success
    if episode.is_complete() is None:
        episode.complete = original.is_complete()


def _note_decoded(original: EpisodeData, episode: EpisodeData, changes: Changes) -> None:
    for name, change in changes.columns.items():
        before = original.columns[name]
        if not (change.name and isinstance(before, Column) and before.codec and before.codec.is_lossy):
            continue
        if as_column(episode.columns[change.name]).codec is None:
            change.notes.append(f"decoded from {before.codec.name}")


def _by_pattern(option: Any) -> Any:
    """An option as `parse_rules` takes it. A size such as `(84, 84)`, or a dtype, is one value for all columns."""
    is_size = isinstance(option, list | tuple) and option and all(isinstance(item, int) for item in option)
    if is_size or not isinstance(option, str | int | Sequence | Mapping | None):
        return {ALL: option}
    return option

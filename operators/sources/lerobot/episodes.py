"""The episodes of a dataset and their files: the episode list, checked against the files that there are.

A list that agrees with itself, `meta/info.json`, the files' names and the data's footers is not checked further here.
Its episodes are made as they are gone through. Only a list that needs mending is held whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby, pairwise
from operator import itemgetter

from ...codecs.video import open_video
from ...containers.account import Account
from ...errors import SourceError
from ...long_lists import LazyList, in_batches
from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from .data import STALE_FILE, ListedContent, RowCounts, choose_files, count_all_rows, footers_agree
from .frames import Footage, VideoSpan, end_to_end, overlaps, shown_frames
from .meta import Info, MetaRow, as_whole_number
from .paths import PathTemplate

_EPISODES_AT_ONCE = 1024


@dataclass
class PlannedEpisode:
    """Where one episode lies, as far as planning can tell."""

    record: MetaRow  # Its entry in the list, or only its `episode_index`.
    length: int | None  # Counted where the list was in doubt, else as listed.
    is_listed: bool = True
    data: tuple[FileInfo, ...] = ()
    footage: dict[str, Footage] = field(default_factory=dict)  # By camera.
    fault: str | None = None  # Why it cannot be read.

    @property
    def index(self) -> int:
        return int(self.record["episode_index"])

    @property
    def files(self) -> list[FileInfo]:
        return [*self.data, *(footage.file for footage in self.footage.values())]


class EpisodeFinder:
    """Turns the episode list into episodes. With `add_unlisted`, those that only the data files have are added."""

    def __init__(self, root: Location, info: Info, data: PathTemplate, account: Account, *, add_unlisted: bool) -> None:
        self._root, self._info, self._data, self._account = root, info, data, account
        self._add_unlisted = add_unlisted
        self.is_partial = False  # A data file that cannot be read may hold further episodes.
        self._moved_up: set[int] = set()  # Episodes whose rows may be those of a later entry.

    def find(self, records: Sequence[MetaRow]) -> Sequence[PlannedEpisode]:
        listed = LazyList(len(records), partial(self._listed, records))
        unlisted = []
        if self._add_unlisted and not self._info.is_v3:
            unlisted = list(self._with_data(_unlisted(self._data.episodes(), listed)))
        needs_counting = self._info.is_v3 and not self._is_consistent(listed)
        if not (unlisted or needs_counting):
            return self._with_cameras(listed, _listed_cameras(records))
        episodes = [*listed, *unlisted]
        if needs_counting:
            self._count_rows(episodes)
        episodes.sort(key=lambda episode: episode.index)
        return self._without_leftovers(list(self._with_cameras(episodes, _listed_cameras(records))))

    def _listed(self, records: Iterable[MetaRow]) -> Iterator[PlannedEpisode]:
        return self._with_data(PlannedEpisode(record, as_whole_number(record.get("length"))) for record in records)

    def _with_data(self, episodes: Iterable[PlannedEpisode]) -> Iterator[PlannedEpisode]:
        for episode, file in _with_files(episodes, self._data):
            if isinstance(file, FileInfo):
                episode.data = (file,)
            else:
                episode.fault = file
            yield episode

    def _is_consistent(self, episodes: Sequence[PlannedEpisode]) -> bool:
        listed: dict[FileInfo, ListedContent] = defaultdict(ListedContent)
        stop = 0
        for number, episode in enumerate(episodes):
            start, stop = stop, stop + (episode.length or 0)
            offsets = episode.record.get("dataset_from_index", start), episode.record.get("dataset_to_index", stop)
            if episode.index != number or not episode.length or episode.fault or offsets != (start, stop):
                return False
            content = listed[episode.data[0]]
            content.rows += episode.length
            content.episodes.append(number)
        totals = {"total_episodes": len(episodes), "total_frames": stop}
        if any(self._info.document.get(name, total) != total for name, total in totals.items()):
            return False
        return listed.keys() >= set(self._data.present()) and footers_agree(self._root, listed)

    def _count_rows(self, episodes: list[PlannedEpisode]) -> None:
        """Take the files and lengths from the rows themselves."""
        listed = dict.fromkeys(file for episode in episodes for file in episode.data)
        found, faults = count_all_rows(self._root, list(dict.fromkeys([*self._data.present(), *listed])))
        for file in faults.keys() - listed.keys():
            self._account.warn(f"No listed episode is in {file.name}, and any other is left out: {faults[file]}")
            self.is_partial = True
        self._renumber(episodes, found)
        if sorted(found) == list(range(len(found))):
            counted = [sum(found[index].values()) for index in range(len(found))]
            self._moved_up = _moved_up([episode.length for episode in episodes], counted)
        if self._add_unlisted:
            episodes += _unlisted(set(found), episodes)
        for episode in episodes:
            listed_file = next(iter(episode.data), None)
            if listed_file in faults:
                continue  # It fails when it is read.
            try:
                counts = choose_files(episode.index, found.get(episode.index, {}), listed_file, episode.length)
            except SourceError as error:
                episode.fault = str(error)
                continue
            if counts:
                if episode.is_listed and tuple(counts) != episode.data:
                    self._account.warn(STALE_FILE)
                episode.length, episode.fault = sum(counts.values()), None
            episode.data = tuple(counts)

    def _renumber(self, episodes: list[PlannedEpisode], found: dict[int, RowCounts]) -> None:
        """Go by the rows' numbers where every entry's file, offset and length are those of another numbering."""
        lengths = {index: sum(found[index].values()) for index in sorted(found)}
        offsets = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))

        def describes(episode: PlannedEpisode, index: int) -> bool:
            listed = episode.data, episode.record.get("dataset_from_index"), episode.length
            return index in found and listed == (tuple(found[index]), offsets[index], lengths[index])

        listed = [episode.index for episode in episodes]
        # One off, or in the rows' order, as after a tool deleted an episode and renumbered only the list.
        for numbers in ([index - 1 for index in listed], [index + 1 for index in listed], sorted(found)):
            if len(numbers) == len(listed) and numbers != listed and all(map(describes, episodes, numbers)):
                self._account.warn("The episode list numbers its episodes unlike the rows, which were believed.")
                for episode, number in zip(episodes, numbers, strict=True):
                    episode.record["episode_index"] = number
                return

    def _with_cameras(self, episodes: Sequence[PlannedEpisode], listed: set[str]) -> Sequence[PlannedEpisode]:
        if not episodes:
            return episodes
        declared, found = self._info.cameras, set(listed)
        try:
            videos = PathTemplate(self._root, self._info, "video_path")
        except SourceError:
            if declared and (listed or not self._info.is_v3):
                raise
        else:
            found = videos.cameras()
            for camera in declared:
                if self._is_filmed_as_listed(episodes, camera, videos):
                    episodes = LazyList(len(episodes), partial(self._with_footage, episodes, camera, videos))
                else:
                    episodes = list(episodes)
                    self._mend_footage(episodes, camera, videos)
        for camera in sorted(found - set(declared)):
            self._account.drop(camera, "it is not declared as video")
            self._account.warn(f"The camera {camera!r} is left out: meta/info.json does not declare it as a video.")
        for camera in declared:
            if camera not in found and not any(camera in episode.footage for episode in episodes):
                self._account.drop(camera, "it is declared, but has no video file")
                self._account.warn(f"The camera {camera!r} is left out: no episode has a video file for it.")
        return episodes

    def _is_filmed_as_listed(self, episodes: Iterable[PlannedEpisode], camera: str, videos: PathTemplate) -> bool:
        """Whether each episode has its rows and a video file, and those that share a file follow one another in it."""
        seen = set()
        for file, run in _runs_by_file(episodes, camera, videos):
            if isinstance(file, str) or file in seen or not all(episode.data for episode in run):
                return False
            if not self._are_in_order([self._span(episode, camera) for episode in run]):
                return False
            seen.add(file)
        return True

    def _with_footage(
        self, episodes: Iterable[PlannedEpisode], camera: str, videos: PathTemplate
    ) -> Iterator[PlannedEpisode]:
        for file, run in _runs_by_file(episodes, camera, videos):
            assert isinstance(file, FileInfo)
            footage = Footage(file, tuple(self._span(episode, camera) for episode in run))
            for episode in run:
                episode.footage[camera] = footage
                yield episode

    def _mend_footage(self, episodes: list[PlannedEpisode], camera: str, videos: PathTemplate) -> None:
        listed = videos.listed([episode.record for episode in episodes], camera)
        spans: dict[FileInfo, list[VideoSpan]] = {}
        for episode, file in zip(episodes, listed, strict=True):
            if isinstance(file, FileInfo):
                spans.setdefault(file, []).append(self._span(episode, camera))
        if self._info.is_v3:
            lacks_files = any(e.data and isinstance(file, str) for e, file in zip(episodes, listed, strict=True))
            lacks_rows = any(episode.length and not episode.data for episode in episodes)
            if lacks_files or lacks_rows or not all(self._are_in_order(each) for each in spans.values()):
                dealt = self._fill_files(episodes, camera, videos.present(camera), spans)
                named = [file for episode, file in zip(episodes, listed, strict=True) if episode.is_listed]
                if not dealt and _are_one_file_off(named, videos.present(camera)):
                    fault = f"Every videos/{camera}/file_index in the episode list seems one off. Correct them."
                    listed, spans = [fault] * len(episodes), {}
                if not dealt and spans:
                    self._refuse_moved_up(episodes, camera)
                spans = dealt or spans
        if not spans and not videos.present(camera):
            return
        footages = [Footage(file, tuple(each)) for file, each in spans.items()]
        by_episode = {span.episode: footage for footage in footages for span in footage.spans}
        for episode, file in zip(episodes, listed, strict=True):
            if episode.index in by_episode:
                episode.footage[camera] = by_episode[episode.index]
            elif episode.data and isinstance(file, str):
                episode.fault = episode.fault or file

    def _refuse_moved_up(self, episodes: list[PlannedEpisode], camera: str) -> None:
        for episode in episodes:
            if episode.index in self._moved_up:
                episode.fault = (
                    "By their lengths, the rows were renumbered after an episode was deleted, and the episode list was "
                    f"not. So its times for {camera!r} may be another episode's. Correct meta/episodes."
                )

    def _are_in_order(self, spans: list[VideoSpan]) -> bool:
        falls = any(first.start > second.start for first, second in pairwise(spans))
        return not falls and not overlaps(spans, 1 / self._info.fps)

    def _span(self, episode: PlannedEpisode, camera: str) -> VideoSpan:
        start = _seconds(episode.record.get(f"videos/{camera}/from_timestamp"))
        stop = _seconds(episode.record.get(f"videos/{camera}/to_timestamp"))
        if not self._info.is_v3 and math.isnan(start):
            start = 0.0
        return VideoSpan(episode.index, episode.length or 0, episode.data, start, stop)

    def _fill_files(
        self,
        episodes: list[PlannedEpisode],
        camera: str,
        files: list[FileInfo],
        listed: dict[FileInfo, list[VideoSpan]],
    ) -> dict[FileInfo, list[VideoSpan]]:
        """Deal the episodes out to a camera's files in order, if their rows fill each exactly. Else to none."""
        period = 1 / self._info.fps
        try:
            sizes = in_parallel(lambda file: len(shown_frames(open_video(self._root / file.name, file.size))), files)
        except SourceError:
            return {}
        filled = []
        for file, size in zip(files, sizes, strict=True):
            spans = listed.get(file, [])
            if sum(span.length for span in spans) == size and end_to_end(spans, period):
                filled += [span.episode for span in spans if span.data]
        if filled != sorted(filled):
            return {}  # Where the list is borne out, the files are not in the episodes' order.
        waiting = [VideoSpan(each.index, each.length or 0, each.data) for each in reversed(episodes) if each.data]
        dealt: dict[FileInfo, list[VideoSpan]] = {}
        for file, room in zip(files, sizes, strict=True):
            while waiting and room > 0:
                room -= waiting[-1].length
                dealt.setdefault(file, []).append(waiting.pop())
            if room:
                return {}
        if waiting:
            return {}
        for file, spans in dealt.items():
            as_listed = [span.episode for span in spans] == [span.episode for span in listed.get(file, [])]
            if as_listed and not overlaps(listed[file], period):
                dealt[file] = listed[file]
            else:
                self._account.guess(
                    f"The episode list does not place every episode of {camera!r} rightly. Its files have one frame "
                    "for each row, so the episodes are taken to fill them in order."
                )
        return dealt

    def _without_leftovers(self, episodes: list[PlannedEpisode]) -> list[PlannedEpisode]:
        """Leave out what a recorder had not finished: episodes that are incomplete, unlisted and not counted."""
        total = self._info.document.get("total_episodes")
        unlisted = [episode for episode in episodes if not episode.is_listed]
        listed = [episode.index for episode in episodes if episode.is_listed and episode.data]
        last = max(listed, default=-1)
        leftovers = [episode for episode in unlisted if episode.fault and episode.index > last and total == len(listed)]
        if leftovers:
            self._account.warn(
                f"Left out, as neither listed nor complete: {_name(leftovers)}. The recorder may have been stopped."
            )
            self.is_partial = True
        gone = {episode.index for episode in leftovers}
        added = [episode for episode in unlisted if episode.index not in gone]
        if added:
            self._account.warn(
                f"The episode list lacks {_name(added)}, whose rows exist and are read. To read only what is listed, "
                "use --format-option episode_list=follow."
            )
        return [episode for episode in episodes if episode.index not in gone]


def _with_files(
    episodes: Iterable[PlannedEpisode], files: PathTemplate, camera: str | None = None
) -> Iterator[tuple[PlannedEpisode, FileInfo | str]]:
    """Each episode with its listed file, or why it has none."""
    for batch in in_batches(episodes, _EPISODES_AT_ONCE):
        yield from zip(batch, files.listed([episode.record for episode in batch], camera), strict=True)


def _runs_by_file(
    episodes: Iterable[PlannedEpisode], camera: str, videos: PathTemplate
) -> Iterator[tuple[FileInfo | str, list[PlannedEpisode]]]:
    for file, run in groupby(_with_files(episodes, videos, camera), itemgetter(1)):
        yield file, [episode for episode, _ in run]


def _unlisted(found: set[int], listed: Iterable[PlannedEpisode]) -> list[PlannedEpisode]:
    indices = sorted(found.difference(episode.index for episode in listed))
    return [PlannedEpisode({"episode_index": index}, None, is_listed=False) for index in indices]


def _moved_up(listed: list[int | None], counted: list[int]) -> set[int]:
    """The episodes that may have moved up, if the counted lengths are the listed ones without some before the end."""
    if counted == listed[: len(counted)]:
        return set()
    moved = set()
    place = len(listed) - 1
    for episode in reversed(range(len(counted))):
        while place >= episode and listed[place] != counted[episode]:
            place -= 1
        if place < episode:
            return set()
        if place > episode:
            moved.add(episode)
        place -= 1
    return moved


def _are_one_file_off(listed: list[FileInfo | str], present: list[FileInfo]) -> bool:
    """Whether the list names a missing file at one end, and leaves a file unnamed at the other."""
    if not present or not listed:
        return False
    are_late = isinstance(listed[-1], str) and present[0] not in listed
    are_early = isinstance(listed[0], str) and present[-1] not in listed
    return (are_late or are_early) and any(isinstance(file, FileInfo) for file in listed)


def _listed_cameras(records: Sequence[MetaRow]) -> set[str]:
    fields = {name for record in records[:1] for name, value in record.items() if value is not None}
    return {name.split("/")[1] for name in fields if name.startswith("videos/") and name.endswith("/file_index")}


def _seconds(value: object) -> float:
    if isinstance(value, int | float) and abs(value) < 1e12:
        return float(value)
    return math.nan


def _name(episodes: list[PlannedEpisode]) -> str:
    if len(episodes) == 1:
        return f"episode {episodes[0].index}"
    return f"{len(episodes):,} episodes from {episodes[0].index} to {episodes[-1].index}"

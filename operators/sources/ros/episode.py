"""One episode of a log, in one pass over its messages."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...containers.account import Account
from ...containers.documents import first_of, lookup
from ...errors import EpisodeError
from ...model.columns import BLOCK_BYTES, slice_rows
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ..mapping.columns import ColumnRows, assemble
from ..mapping.files import suggestion
from ..mapping.schema import ALL_SAMPLES, EpisodeMapping, MappedColumn
from ..source import NoSteps
from . import pictures
from .decoding import decode, decode_typed
from .fields import TopicField, joint_names, no_topic
from .log import LogFiles, RobotLog
from .parts import ALL_TIME, LogMessage
from .poses import FrameTree
from .samples import FieldSamples

LOG_TIME = "log"
_PROMPT = "lerobot.operator_prompt"
_KEY_FRAME_SEARCH = (1, 4, 16, 64)  # Seconds before a cut.


class LogEpisode(NamedTuple):
    """Where an episode lies, and what it needs from outside that place."""

    log: LogFiles
    joints: Mapping[str, list[str]]  # The order of each topic's joints.
    span: tuple[int, int] = ALL_TIME  # In log time.
    part_spans: Mapping[str, tuple[int, int] | None] = {}
    earlier: tuple[LogMessage, ...] = ()  # What latched topics said before it.


def described_by(mapping: EpisodeMapping) -> list[str]:
    """The references that give one value an episode."""
    return [text for text in (mapping.instruction, mapping.success, mapping.seed, *mapping.metadata.values()) if text]


def messages_of(
    log: RobotLog, mapping: EpisodeMapping, texts: Sequence[str], span: tuple[int, int] = ALL_TIME
) -> Iterator[LogMessage]:
    """The messages of every topic that one of the references may name, with the mapping's definitions."""
    names = {".".join(text.lstrip("/").split(".")[:stop]) for text in texts for stop in range(1, text.count(".") + 2)}
    messages = log.messages({*names, *(f"/{name}" for name in names)}, span)
    if not mapping.definitions:
        return messages
    given = {name.replace("/msg/", "/"): text for name, text in mapping.definitions.items()}
    all_types = "".join(f"\n{'=' * 80}\nMSG: {name}\n{text}" for name, text in given.items())
    definitions = {name.replace("/", "/msg/"): (text + all_types).encode() for name, text in given.items()}

    def defined(message: LogMessage) -> LogMessage:
        if message.topic.definition or message.topic.type not in definitions:
            return message
        return message._replace(topic=message.topic._replace(definition=definitions[message.topic.type]))

    return map(defined, messages)


def static_topics(mapping: EpisodeMapping) -> list[str]:
    return [f"{column.parts[0].source}_static" for column in mapping.columns.values() if column.frames]


class LogEpisodeReader:
    """Its columns last until `resources` is closed."""

    def __init__(
        self, log: RobotLog, mapping: EpisodeMapping, place: LogEpisode, resources: ExitStack, account: Account
    ) -> None:
        self._log, self._mapping, self._place, self._resources = log, mapping, place, resources
        self._account = account
        self._samples: dict[tuple[str, int], list[FieldSamples]] = {}  # By column and part.
        self._trees = {name: FrameTree() for name, column in mapping.columns.items() if column.frames}
        self._samples_of: dict[str, list[FieldSamples]] = defaultdict(list)  # By topic.
        self._takers: dict[str, list[Any]] = {}  # What else takes the messages of each topic that was met.
        self._said: dict[str, list[LogMessage]] = defaultdict(list)

    def read(self, key: str) -> EpisodeData:
        # Once glibc has freed a block this large, it reuses the memory of smaller ones. Until then it gives that of
        # each chunk back to the system, and the page faults cost a third of the time.
        np.empty(2 * BLOCK_BYTES, np.uint8)
        mapping, place = self._mapping, self._place
        texts = [part.source for column in mapping.columns.values() for part in column.parts]
        texts += described_by(mapping) + static_topics(mapping)
        for message in chain(place.earlier, messages_of(self._log, mapping, texts, place.span)):
            self._take(message)
        if not self._takers and place.span != ALL_TIME:
            raise NoSteps("none of the mapping's topics has a message in it")
        found = list(self._rows())
        if not found:
            raise EpisodeError("None of the columns' topics has a message. Check them against `rollmill scan`.")
        try:
            columns, steps = assemble(found, mapping, self._account)
        except EpisodeError as error:
            advice = "For the recorder's clock, put `time: log` at the top of the mapping."
            raise EpisodeError(
                str(error).replace("Give them times of one clock, in the right `time_unit`.", advice)
            ) from None
        for name in self._log.topics.keys() - self._takers.keys():
            if not any(TopicField.find(text, [name]) for text in texts):
                self._account.drop(name, "the mapping does not name it")
        return self._described(EpisodeData(key, columns, steps, metadata=dict(self._log.metadata)))

    def _take(self, message: LogMessage) -> None:
        topic = message.topic.name
        if topic not in self._takers:
            self._takers[topic] = self._subscribe(message, decode(message))
        takers = [samples.add for samples in self._samples_of[topic] if not samples.add_undecoded(message)]
        takers += self._takers[topic]
        if takers:
            decoded = decode(message)
            for take in takers:
                take(message, decoded)

    def _subscribe(self, first: LogMessage, decoded: Any) -> list[Any]:
        """Start the samples of a topic that has just been met, and return what else takes its messages."""
        topic, takers = first.topic.name, list[Any]()
        for name, column in self._mapping.columns.items():
            for number, part in enumerate(column.parts):
                by_log_time = part.time == LOG_TIME
                field = TopicField.find(part.source, [topic])
                if column.frames and (field or TopicField.find(f"{part.source}_static", [topic])):
                    tree, how = self._trees[name], {"is_static": not field, "by_log_time": by_log_time}
                    takers.append(lambda message, value, tree=tree, how=how: tree.add(value, message.logged, **how))
                elif field and first.logged >= self._place.span[0]:
                    groups = self._joint_groups(column, topic, decoded)
                    own = [FieldSamples(field, joints, by_log_time=by_log_time) for joints in groups]
                    self._samples[name, number] = own
                    for samples in own:
                        self._resources.callback(samples.kept.close)
                    self._samples_of[topic] += own
                    if self._place.span[0] and pictures.kind_of(decoded) == pictures.H264:
                        self._lead_in(own[0], first, decoded)
        if any(TopicField.find(text, [topic]) for text in described_by(self._mapping)):
            takers.append(self._note)
        return takers

    def _joint_groups(self, column: MappedColumn, topic: str, decoded: Any) -> list[Sequence[str] | None]:
        """The joints that are sampled together. A topic that names none, such as a gripper's, is taken whole."""
        if not column.joints or joint_names(decoded) is None:
            return [self._place.joints.get(topic)]
        if column.sample == ALL_SAMPLES:
            return [list(column.joints)]
        return [[joint] for joint in column.joints]

    def _note(self, message: LogMessage, _: Any) -> None:
        said = self._said[message.topic.name]
        if not said or said[-1].data != message.data or said[-1].logged < self._place.span[0]:
            said.append(message._replace(data=bytes(message.data)))

    def _lead_in(self, samples: FieldSamples, first: LogMessage, decoded: Any) -> None:
        """Video that is cut between key frames starts at the one before."""
        if pictures.is_key_frame(decoded):
            return
        log = RobotLog(self._log.root, self._log.files, self._account)  # The other is in the middle of a part.
        log.spans = self._log.spans
        with ExitStack() as resources:
            resources.callback(log.close)
            for seconds in _KEY_FRAME_SEARCH:
                span = (first.logged - seconds * 10**9, first.logged)
                before = [
                    message._replace(data=bytes(message.data), place=None)
                    for message in messages_of(log, self._mapping, [first.topic.name], span)
                ]
                keys = [number for number, message in enumerate(before) if pictures.is_key_frame(decode(message))]
                if keys:
                    for message in before[keys[-1] :]:
                        samples.add(message, decode(message))
                    samples.lead = len(samples.times)
                    return

    def _rows(self) -> Iterator[ColumnRows]:
        for name, column in self._mapping.columns.items():
            own = [self._samples.get((name, number)) for number in range(len(column.parts))]
            is_there = all(each and each[0].times for each in own)
            if column.frames:
                is_there = all(map(self._trees[name].has, column.frames))
            if column.optional and not is_there:
                self._account.warn(f"Some episodes have no messages for {name!r}, and lack that column.")
                continue
            for part, found in zip(column.parts, own, strict=True):
                self._account.map(part.source, name, "put on the grid of steps")
                field = TopicField.find(part.source, self._log.topics)
                if field is None:
                    raise no_topic(part.source, self._log.topics)
                if column.frames:
                    times, poses = self._trees[name].poses(*column.frames)
                    yield ColumnRows(name, column, part.source, poses, times)
                    continue
                if not found:
                    raise EpisodeError(f"{field.topic} has no messages here. Leave it out, or make it `optional`.")
                seen = sorted(found[0].joints_seen)
                is_beside_joints = not seen and any(each and each[0].joints_seen for each in own)
                for joint in column.joints:
                    if joint not in seen and not is_beside_joints:
                        raise EpisodeError(f"{field.topic} has no joint {joint!r}. {suggestion(joint, seen)}")
                for samples in found:
                    origin = part.source
                    if column.joints and samples.joints and column.sample != ALL_SAMPLES:
                        origin += f" of {samples.joints[0]}"
                        samples.ignored.pop("lack some of the joints", None)
                    values = slice_rows(samples.values(), samples.lead, len(samples.times))
                    for why in samples.ignored:
                        self._account.warn(f"Messages of {part.source} that {why} are ignored.")
                    yield ColumnRows(name, column, origin, values, np.array(samples.times)[samples.lead :])

    def _described(self, episode: EpisodeData) -> EpisodeData:
        mapping, metadata = self._mapping, episode.metadata
        prompts = [metadata.get(_PROMPT), *(lookup(record, _PROMPT) for record in metadata.values())]
        episode.instruction = first_of(str, *prompts)
        if mapping.instruction and not mapping.instruction.startswith("/") and " " in mapping.instruction:
            episode.instruction = mapping.instruction
        elif mapping.instruction:
            said = self._value(mapping.instruction, "instruction")
            if said is not None and not isinstance(said, str):
                raise EpisodeError(f"`instruction` is {said!r:.80}; expected text, as in /task.data.")
            episode.instruction = said
        for role, kind in (("success", bool), ("seed", int)):
            if getattr(mapping, role):
                said = self._value(getattr(mapping, role), role)
                if said is not None and not isinstance(said, int | float):
                    raise EpisodeError(f"`{role}` is {said!r:.80}; expected a number or a flag, as in /{role}.data.")
                if said is not None:
                    setattr(episode, role, kind(said))
        for name, text in mapping.metadata.items():
            metadata[name.strip("*") or text] = self._value(text, "metadata")
        return episode

    def _value(self, text: str, role: str) -> Any:
        """What a topic said last: of success, within the episode, and of the rest, by the episode's middle."""
        field = TopicField.find(text, [*self._log.topics, *self._said])
        if field is None and role == "instruction" and not text.startswith("/") and not re.search(r"\w\.[a-z]", text):
            return text
        if field is None:
            raise no_topic(text, self._log.topics)
        self._account.map(text, role)
        said, span = self._said[field.topic], self._place.span
        if span == ALL_TIME:
            span = self._log.span()
        if role == "success":
            said = [message for message in said if message.logged >= span[0]]
        else:
            said = [message for message in said if message.logged <= sum(span) // 2] or said[:1]
        if not said:
            self._account.warn(f"{field.topic} says nothing in some episodes, which have no {role} from it.")
            return None
        return to_plain(field.of(decode_typed(said[-1])))

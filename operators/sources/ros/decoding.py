"""From a topic's definition to its messages as objects. rosbags makes code of definitions, so those are checked."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import EpisodeError, RollmillError, describe
from ...storage.ranges import ByteSpan
from .fields import members, time_of
from .parts import LogMessage, Topic

_LARGEST_DEFINITION = 2**20
_DEEPEST = 32
_MOST_FIELDS = 100_000  # Of one message, with fixed arrays of messages and text spelt out, as the code has them.
_TYPE_NAME = re.compile(r"[A-Za-z]\w*(/[A-Za-z]\w*){1,3}", re.ASCII)
_FIELD_NAME = re.compile(r"(?!__)[A-Za-z_]\w*", re.ASCII)
_DTYPES = {"byte": "uint8", "char": "uint8", "octet": "uint8"}
_PROTOBUF_DTYPES = {1: "int32", 2: "int64", 3: "uint32", 4: "uint64", 5: "float64", 6: "float32", 7: "bool", 8: "int32"}
_HEADERS = {"cdr": ["stamp", "frame_id"], "ros1": ["seq", "stamp", "frame_id"]}
_MOST_PADDING = {"cdr": 3, "ros1": 0}
_LENGTH = struct.Struct("<I")
_LITTLE_ENDIAN_CDR = b"\0\1"
_STAMP, _STAMP_START = struct.Struct("<iI"), 4  # After CDR's own head, or ROS 1's `seq`.


class MessageDecoder(NamedTuple):
    decode: Callable[[Any], Any]
    typed: Callable[[Any], Any]  # A decoded message as dicts and lists whose numbers have their declared types.


def decode(message: LogMessage) -> Any:
    decoder = decoder_of(message.topic)
    try:
        return decoder.decode(message.data)
    except MemoryError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise EpisodeError(
            f"The message of {message.topic.name} logged at {message.logged / 1e9:.3f} s is no {message.topic.type} "
            f"({describe(error)}). Check the definition, or leave the topic out."
        ) from error


def decode_typed(message: LogMessage) -> Any:
    return decoder_of(message.topic).typed(decode(message))


def span_of(value: Any, message: LogMessage) -> ByteSpan | None:
    """Where in a message a decoded field lies, if it is an array that the decoder has not copied."""
    if message.topic.encoding not in _HEADERS or not isinstance(value, np.ndarray) or not value.size:
        return None
    whole = np.frombuffer(message.data, np.uint8)
    start: int = value.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    if not 0 <= start <= len(whole) - value.nbytes:
        return None
    return start, start + value.nbytes


class MessagePattern:
    """A message's bytes, less its stamp and its arrays of numbers.

    Another message with those bytes has the same names and lengths, so its arrays lie in the same places, and it need
    not be decoded. Most of a log's messages are such, as the joint states of one driver are. A `payload` that ends the
    message, as a picture file does, may differ in length too.
    """

    def __init__(self, message: LogMessage, decoded: Any, payload: ByteSpan | None = None) -> None:
        self._topic = message.topic
        self._stamp: int | None = time_of(decoded, 0)  # None if each message has its own.
        size = len(message.data)
        self._is_open = payload is not None and _ends_with_sequence(message, payload)
        if payload and self._is_open:
            size = payload[0] - _LENGTH.size
        spans = [span_of(array, message) for array in _arrays(decoded)]
        free = sorted(span for span in spans if span and span[1] <= size)
        if _starts_with_header(message):
            self._stamp, start = None, _STAMP_START
            if message.topic.encoding == "ros1":
                start = 0
            free.insert(0, (start, _STAMP_START + _STAMP.size))
        format, position = "", 0
        for start, stop in free:
            format += f"{start - position}s{stop - start}x"
            position = stop
        self._fixed = struct.Struct(f"{format}{size - position}s")
        self._expected = self._fixed.unpack_from(message.data)
        self._payload = payload

    def matches(self, message: LogMessage) -> bool:
        data, size = message.data, self._fixed.size
        if self._is_open:
            fits = len(data) > size + _LENGTH.size and _ends_with_sequence(message, self.payload(message))
        else:
            fits = len(data) == size
        return fits and message.topic == self._topic and self._fixed.unpack_from(data) == self._expected

    def payload(self, message: LogMessage) -> ByteSpan:
        """Where that lies in a message that matches."""
        assert self._payload is not None
        if not self._is_open:
            return self._payload
        start = self._payload[0]
        return start, start + _LENGTH.unpack_from(message.data, self._fixed.size)[0]

    def time_of(self, message: LogMessage) -> int:
        """What `fields.time_of` would give for a message that matches."""
        stamp = self._stamp
        if stamp is None:
            seconds, rest = _STAMP.unpack_from(message.data, _STAMP_START)
            stamp = seconds * 10**9 + rest
        return stamp or message.logged


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
        return
    for item in value if isinstance(value, list) else members(value).values():
        yield from _arrays(item)


def _ends_with_sequence(message: LogMessage, span: ByteSpan) -> bool:
    """Whether these bytes follow their number, and nothing but padding follows them."""
    start, stop = span
    if start < _LENGTH.size or not 0 <= len(message.data) - stop <= _MOST_PADDING[message.topic.encoding]:
        return False
    return bool(_LENGTH.unpack_from(message.data, start - _LENGTH.size)[0] == stop - start)


def _starts_with_header(message: LogMessage) -> bool:
    """Whether its first field is the standard header, in little-endian bytes."""
    encoding = message.topic.encoding
    if encoding == "cdr" and message.data[:2] != _LITTLE_ENDIAN_CDR:
        return False
    name, header = next(iter(decode_typed(message).items()))
    if name != "header" or list(members(header)) != _HEADERS[encoding]:
        return False
    stamp = [(name, type(value)) for name, value in members(header["stamp"]).items()]
    return stamp == [("sec", np.int32), ("nanosec", np.uint32)] and type(header.get("seq", np.uint32())) is np.uint32


@lru_cache(256)
def decoder_of(topic: Topic) -> MessageDecoder:
    try:
        if len(topic.definition) > _LARGEST_DEFINITION:
            raise ValueError(f"it has {len(topic.definition):,} bytes, and the limit is {_LARGEST_DEFINITION:,}")
        if topic.encoding in ("cdr", "ros1"):
            return _ros_decoder(topic)
        if topic.encoding == "protobuf":
            return _protobuf_decoder(topic)
        if topic.encoding == "json":
            return MessageDecoder(lambda data: json.loads(bytes(data)), _typed_json)
        raise ValueError(f"its encoding is {topic.encoding!r:.40}; expected cdr, ros1, protobuf or json")
    except (RollmillError, MemoryError):
        raise
    except Exception as error:
        raise EpisodeError(
            f"The definition of {topic.type!r:.100} on {topic.name} is refused: {error!s:.300}. Leave the topic out."
        ) from error


def parse_definition(name: str, text: str) -> dict[str, Any]:
    """The types in `.msg` or IDL text. No code is made."""
    from rosbags.typesys import get_types_from_idl, get_types_from_msg

    if not _TYPE_NAME.fullmatch(name):
        raise ValueError("that is not a type's name")
    if not re.search(r"^\s*module \w+\s*\{", text, re.MULTILINE):
        return get_types_from_msg(text.replace("roslib/Header", "std_msgs/Header"), name)
    types: dict[str, Any] = {}
    for section in re.split(r"^=+\nIDL: .*\n", text, flags=re.MULTILINE):
        if section.strip():
            types |= get_types_from_idl(re.sub(r"(?m)^#include.*$", "", section))
    return types


def _ros_decoder(topic: Topic) -> MessageDecoder:
    from rosbags.typesys import Stores, get_typestore

    types = {}
    if topic.definition.strip() or topic.encoding == "ros1":
        types = parse_definition(topic.type, topic.definition.decode(errors="replace"))
    used: dict[str, Any] = {}
    _check(topic.type, types, used, {}, 0)
    store = get_typestore(Stores.EMPTY)
    store.register({name: fields for name, fields in used.items() if name not in store.fielddefs})
    deserialize = store.deserialize_cdr
    if topic.encoding == "ros1":
        deserialize = store.deserialize_ros1

    def typed(value: Any, kind: Any = None) -> Any:
        if isinstance(value, np.ndarray | str):
            return value
        if isinstance(value, list):
            return [typed(item) for item in value]
        if not hasattr(value, "__msgtype__"):
            return np.array(value).astype(_DTYPES.get(kind[0], kind[0]))[()]
        fields = zip(vars(value).items(), store.fielddefs[value.__msgtype__][1], strict=False)
        return {name: typed(item, declared[1]) for (name, item), (_, declared) in fields}

    return MessageDecoder(partial(deserialize, typename=topic.type), typed)


@lru_cache(1)
def _built_in() -> dict[str, Any]:
    from rosbags.typesys import Stores, get_typestore

    return dict(get_typestore(Stores.ROS2_HUMBLE).fielddefs)


def _check(name: str, types: dict[str, Any], used: dict[str, Any], sizes: dict[str, int], depth: int) -> int:
    """Put a type and those in it into `used`, without their constants. Returns its number of fields."""
    from rosbags.interfaces import Nodetype

    if name in sizes:
        return sizes[name]
    if depth > _DEEPEST:
        raise ValueError(f"its types contain themselves, or are nested more than {_DEEPEST} deep")
    if not _TYPE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a type's name")
    if name not in types and name not in _built_in():
        raise ValueError(f"the log does not define {name}. Give its .msg text under `definitions` in the mapping")
    _, fields = types.get(name) or _built_in()[name]
    size = 1
    for field, (kind, detail) in fields:
        if not _FIELD_NAME.fullmatch(field):
            raise ValueError(f"{field!r} is not a field's name")
        count = 1
        if kind in (Nodetype.ARRAY, Nodetype.SEQUENCE):
            if kind == Nodetype.ARRAY:
                count = detail[1]
            kind, detail = detail[0]
        if count < 0:
            raise ValueError(f"{field!r} has a negative length")
        if kind == Nodetype.NAME:
            size += count * _check(detail, types, used, sizes, depth + 1)
        elif detail[0] == "string":
            size += count
    if size > _MOST_FIELDS:
        raise ValueError(f"{name} has more than {_MOST_FIELDS:,} fields")
    used[name], sizes[name] = ([], fields), size
    return size


def _protobuf_decoder(topic: Topic) -> MessageDecoder:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(topic.definition).file}
    pool = descriptor_pool.DescriptorPool()

    def add(name: str) -> None:
        if name in files:
            file = files.pop(name)
            for needed in file.dependency:
                add(needed)
            pool.Add(file)

    for name in list(files):
        add(name)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(topic.type))
    return MessageDecoder(lambda data: _protobuf_fields(kind.FromString(bytes(data)), ()), lambda value: value)


def _protobuf_fields(message: Any, outer: tuple[str, ...]) -> dict[str, Any]:
    """An unset message counts as zeros, unless it is of a type that it lies in."""
    fields: dict[str, Any] = {}
    outer = (*outer, message.DESCRIPTOR.full_name)
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.cpp_type in _PROTOBUF_DTYPES:
            value = np.array(value, _PROTOBUF_DTYPES[field.cpp_type])[()]
        elif hasattr(value, "DESCRIPTOR"):
            if value.DESCRIPTOR.full_name in outer and not message.HasField(field.name):
                continue
            value = _protobuf_fields(value, outer)
        elif hasattr(value, "keys"):
            value = {str(key): _protobuf_item(value[key], outer) for key in sorted(value)}
        elif not isinstance(value, str | bytes):
            value = [_protobuf_item(item, outer) for item in value]
        fields[field.name] = value
    return fields


def _protobuf_item(item: Any, outer: tuple[str, ...]) -> Any:
    if hasattr(item, "DESCRIPTOR"):
        return _protobuf_fields(item, outer)
    return item


def _typed_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _typed_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_typed_json(item) for item in value]
    if isinstance(value, bool):
        return np.bool_(value)
    if isinstance(value, int | float):
        return np.float64(value)
    return value

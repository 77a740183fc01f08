"""The TFRecord and protobuf parsers, against Google's library and against seeded damage."""

import random
import struct
from contextlib import closing

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support.sources.rlds import example, field, record, varint

from rollmill.errors import SourceError
from rollmill.operators.containers.tfrecord import example as protobuf
from rollmill.operators.containers.tfrecord.records import RecordFile
from rollmill.operators.storage import Location

INTEGERS = np.array([0, 1, -1, 127, 128, 2**63 - 1, -(2**63), 2**53 + 1])
VALID = example({"a": INTEGERS, "b": np.float32([1.5, -2]), "c": [b"", b"text"], "d": b""})


def values(payload):
    return {
        key: list(map(bytes, feature.strings(0, len(feature))))
        if feature.kind in (protobuf.BYTES, None)
        else feature.numbers(0, len(feature)).tolist()
        for key, feature in protobuf.parse_example(memoryview(payload)).items()
    }


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data))
        data[place : place + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return bytes(data)


@pytest.mark.slow
def test_integers_written_by_googles_library_parse_in_any_range(monkeypatch):
    monkeypatch.setattr(protobuf, "_PIECE_BYTES", 32)
    file = descriptor_pb2.FileDescriptorProto(name="list.proto", syntax="proto3")
    file.message_type.add(name="List").field.add(name="value", number=1, type="TYPE_INT64", label="LABEL_REPEATED")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    rng = np.random.default_rng(0)
    numbers = np.concatenate([INTEGERS, rng.integers(-(2**63), 2**63 - 1, 300) >> rng.integers(0, 64, 300)])
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName("List"))(value=numbers.tolist())

    feature = protobuf.parse_example(example({"a": field(3, message.SerializeToString())}))["a"]

    assert len(feature) == len(numbers)
    for start, stop in np.sort(rng.integers(0, len(numbers) + 1, (200, 2))).tolist():
        np.testing.assert_array_equal(feature.numbers(start, stop), numbers[start:stop], strict=True)


def test_unpacked_and_split_lists_and_unknown_fields_are_accepted():
    unknown = b"\x48\x05" + b"\x51" + bytes(8)
    integers = field(3, b"\x08" + varint(-7) + unknown + field(1, varint(300))) + field(3, field(1, b"\x01\x02"))
    floats = field(2, b"\x0d" + struct.pack("<f", 0.5) + field(1, struct.pack("<f", 2)))
    value_before_key = field(1, field(1, field(2, floats) + field(1, b"f")))

    assert values(example({"i": integers}) + unknown + value_before_key) == {"i": [-7, 300, 1, 2], "f": [0.5, 2]}


@pytest.mark.slow
def test_a_damaged_example_parses_or_is_refused_and_nothing_else():
    assert values(VALID) == {"a": INTEGERS.tolist(), "b": [1.5, -2], "c": [b"", b"text"], "d": []}
    rng, refused = random.Random(1), 0
    for _ in range(5000):
        try:
            values(damaged(VALID, rng))
        except SourceError:
            refused += 1
    assert 1000 < refused < 5000


@pytest.mark.slow
def test_a_damaged_record_file_never_gives_other_bytes(tmp_path):
    payloads, rng, refused = [b"first", b"", bytes(range(90))], random.Random(2), 0
    location = Location.parse(tmp_path / "shard")
    for _ in range(500):
        (tmp_path / "shard").write_bytes(damaged(b"".join(map(record, payloads)), rng))
        with closing(RecordFile(location, location.info())) as file:
            for number, payload in enumerate(payloads):
                try:
                    assert bytes(file.read(number)) == payload
                except SourceError:
                    refused += 1
    assert 400 < refused < 1500


def test_a_record_that_declares_more_than_the_file_holds_is_refused(tmp_path):
    (tmp_path / "shard").write_bytes(record(bytes(10**6))[:100])
    location = Location.parse(tmp_path / "shard")

    with closing(RecordFile(location, location.info())) as file, pytest.raises(SourceError, match="1,000,000 bytes"):
        file.read(0)

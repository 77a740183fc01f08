"""A second reader, written from docs/format.md with stock tools alone, agrees with rollmill."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from support.episodes import make_episode, write_corpus
from xxhash import xxh3_64_hexdigest

import rollmill
from rollmill.operators.corpus.index.schemas import TABLES

PAGE = Path(__file__).parents[2].joinpath("docs/format.md").read_text()


def checked(root, path, size, checksum):
    data = (root / path).read_bytes()
    assert (len(data), xxh3_64_hexdigest(data)) == (size, checksum)
    return data


def newest_snapshot(root):
    data = max(root.glob("manifest/*.json")).read_bytes()
    snapshot = json.loads(data)
    assert xxh3_64_hexdigest(re.sub(rb'"checksum":"\w+",', b"", data, count=1)) == snapshot["checksum"]
    return snapshot


def table_rows(root, entries):
    for entry in entries:
        data = checked(root, **entry["file"])
        if entry["file"]["path"].startswith("index/pages/"):
            yield from table_rows(root, json.loads(data))
        else:
            yield from pq.read_table(pa.BufferReader(data)).to_pylist()


def table_row(value, column):
    if value is None and column["shape"]:
        return np.full(column["shape"], None).tolist()
    if value is None or column["dtype"] in ("str", "bytes"):
        return value
    shape, values = (value["shape"], value["values"]) if column["shape"] is None else (column["shape"], value)
    values = values if isinstance(values, list) else [values]
    flat = np.frombuffer(b"".join(values), column["dtype"]) if isinstance(values[0], bytes) else np.array(values)
    return flat.reshape(shape).tolist()


def read_episodes(root):
    tables = {name: list(table_rows(root, entries)) for name, entries in newest_snapshot(root)["tables"].items()}
    names = {row["id"]: row["name"] for row in tables["datasets"]}
    shards = {row["id"]: json.loads(row["description"]) for row in tables["shards"]}
    for row in (row for row in tables["episodes"] if row["state"] == "live"):
        folder, shard = root / "shards" / row["shard"], shards[row["shard"]]
        files = {path: checked(folder, path, *facts) for path, facts in shard["files"].items()}
        place = pq.read_table(pa.BufferReader(files["episodes.parquet"])).to_pylist()[row["slot"]]
        steps, columns = pq.read_table(pa.BufferReader(files["steps.parquet"])), {}
        for name, column in shard["columns"].items():
            if (length := place[f"length:{name}"]) is None:
                continue
            if column["kind"] == "table":
                columns[name] = [table_row(v, column) for v in steps[name].slice(place["row"], length).to_pylist()]
            else:
                start = place[f"start:{name}"]
                columns[name] = zarr.open_array(folder / column["details"]["path"])[start : start + length].tolist()
        large = json.loads(place["metadata"] or "{}")
        metadata = json.loads(row["metadata"] or "{}") | {key: large[key] for key in row["shard_metadata"] or ()}
        yield f"{names[row['dataset']]}/{row['key']}", metadata, columns


def listed(values):
    return [row if row is None else row.tolist() for row in values] if isinstance(values, list) else values.tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("format") / "corpus"
    odd = {
        "gap": [1.5, None, 3.0],
        "partly masked": np.ma.masked_equal([[1, 2], [3, 0], [0, 0]], 0),
        "ragged": [[1], [[1, 2], [3, 4]], None],
        "text": ["a", "é", ""],
        "bytes": [b"\0", b"", b"\xff"],
        "a.complex": np.array([[1j, 2], [3, 4], [5, 6j]], "complex64"),
        "../tensor": np.arange(3 * 600.0).reshape(3, 600),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollmill.operators.corpus.index.sorted_table.MAX_PART_BYTES", 300)  # Enough parts for a page.
        write_corpus(root, range(20), steps=1)
        with rollmill.Writer(root, name="odd/name") as writer:
            writer.add({"action": np.arange(3), "info": odd}, metadata={"model": "x" * 2000, "old": "y" * 2000, "n": 1})
            writer.add({"action": np.arange(0), "observation": np.ones((1, 16, 16), np.uint16)})
        with rollmill.edit(root) as edit:
            edit.delete(where="seed > 1")
            edit.relabel(where="dataset = 'odd/name'", metadata={"old": None})
            edit.add_pair("demo/e0", "demo/e1")
        with rollmill.Writer(root, name="demo", images="jpeg") as writer:
            writer.add(make_episode(20, picture=16))
    return root


@pytest.mark.slow
def test_a_second_reader_finds_the_same_episodes(root):
    assert any(root.glob("index/pages/*"))
    assert list(read_episodes(root)) == [
        (episode.id, episode.metadata, {name: listed(episode[name]) for name in episode})
        for episode in rollmill.open(root)
    ]


def test_the_page_names_every_field_that_is_written(root):
    snapshot = newest_snapshot(root)
    fields = {*snapshot, *snapshot["expiry"], *(table.name for table in TABLES)}
    fields |= {name.removesuffix("_2") for table in TABLES for name in table.schema.names}
    for entry in (entry for entries in snapshot["tables"].values() for entry in entries):
        fields |= {*entry, *entry["file"], *entry["stats"]}
    for row in table_rows(root, snapshot["tables"]["datasets"]):
        fields |= set(json.loads((root / row["path"]).read_bytes()))
    for row in table_rows(root, snapshot["tables"]["shards"]):
        fields |= set(description := json.loads(row["description"]))
        for column in description["columns"].values():
            fields |= {*column, *column["details"], *column.get("codec", ())}

    assert {field for field in fields if not re.search(f"[`.]{field}[`:]", PAGE)} == set()

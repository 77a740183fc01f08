"""A few lines of mapping convert any layout, with all that a built-in format has."""

import json
import pickle
import shutil
import sys
import tracemalloc

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
import yaml
import zarr
from support.cli import run_json
from support.sources import assert_same_episodes, assert_same_values, convert, frames, numbers
from support.sources.own import LAB_MAPPING, write_lab, write_take
from support.sources.replay_buffer import add_pictures
from support.videos import packets_of

import rollmill
from rollmill.errors import ConflictError, SourceError, UsageError


@pytest.fixture
def lab(tmp_path):
    return write_lab(tmp_path / "my lab [1]")


def test_a_lab_folder_converts_with_its_labels_and_copied_pictures(lab, tmp_path, url):
    (tmp_path / "lab.yaml").write_text(yaml.safe_dump(LAB_MAPPING))
    corpus, receipt = convert(lab.path, url, mapping=tmp_path / "lab.yaml")

    assert_same_episodes(corpus, lab.episodes, lab.lossy)
    assert [(each.instruction, each.success) for each in corpus] == [
        ("task 1", True),
        ("task 2", False),
        ("task 3", True),
    ]
    assert corpus[0].metadata == {"operator": "a"}
    assert receipt["columns"]["observation/wrist"]["codec"] == "jpeg"
    (stored,) = (tmp_path / url).glob("shards/*/videos/observation/front/0.mp4")
    assert packets_of(stored)[:6] == packets_of(lab.path / "day_1/take_2/front.mp4")
    assert receipt["fields"]["data.npz:spare"]["fate"] == "dropped"
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]


def test_a_rerun_reads_only_what_changed_and_another_mapping_is_another_setting(lab, url):
    convert(lab.path, url, mapping=LAB_MAPPING)
    write_take(lab.path / "day_2/take_2", 4)
    shutil.copy(lab.path / "day_1/take_2/wrist/7.jpg", lab.path / "day_1/take_2/wrist/8.jpg")
    (lab.path / "day_2/take_1/notes.txt").write_text("not in the mapping")
    respelt = LAB_MAPPING | {"fps": 10.0, "columns": LAB_MAPPING["columns"] | {"action": {"from": "data.npz:actions"}}}

    _, receipt = convert(lab.path, url, mapping=respelt)

    assert (receipt["converted"], receipt["replaced"], receipt["already_there"]) == (2, 1, 2)
    with pytest.raises(ConflictError, match="format_options"):
        convert(lab.path, url, mapping=LAB_MAPPING | {"instruction": "lift"})


def test_a_job_file_maps_a_bucket_on_ray(lab, tmp_path, url, s3, bucket, shared_ray):
    (tmp_path / "lab.yaml").write_text(yaml.safe_dump(LAB_MAPPING))
    source = {"path": s3.upload(lab.path, f"{bucket}/lab"), "mapping": "lab.yaml"}
    job = {"corpus": str(url), "convert": {"source": [source], "task_size": 1}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    rollmill.run(tmp_path / "job.yaml", progress=False)
    assert_same_episodes(rollmill.open(url), lab.episodes, lab.lossy)


FLAT = {"id": np.repeat([7, 3], [3, 2]), "done": np.array([0, 0, 1, 0, 1]), "q": numbers(0, 5, 3, dtype=np.float64)}
FLAT |= {"u1": numbers(1, 5, dtype=np.float64), "u2": numbers(2, 5, dtype=np.float64)}


def write_flat(path):
    rows = [{name: values[row].tolist() for name, values in FLAT.items()} for row in range(5)]
    if path.suffix == ".npz":
        np.savez_compressed(path, **FLAT)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(FLAT)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w")
        for name, values in FLAT.items():
            group[name] = values
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    elif path.suffix == ".json":
        path.write_text(json.dumps({name: values.tolist() for name, values in FLAT.items()}))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        lines = [";".join(map(str, [r["id"], r["done"], *r["q"], r["u1"], r["u2"]])).replace(".", ",") for r in rows]
        path.write_text("\n".join(["\ufeffBench 2", "id;done;q0;q1;q2;u1;u2", *lines, ";;;;;;"]))
    return path


@pytest.mark.parametrize("suffix", ["npz", "h5", "zarr", "parquet", "json", "jsonl", "csv"])
@pytest.mark.slow
def test_flat_arrays_of_any_kind_are_cut_joined_and_drafted(tmp_path, url, suffix):
    path = write_flat(tmp_path / f"all.{suffix}")
    columns = {"observation": ":q*", "action": ":u1,u2", "terminated": ":done"}
    corpus, _ = convert(path, url, mapping={"ids": ":id", "columns": columns, "metadata": {"number": ":id"}})

    whole = {"observation": FLAT["q"], "action": np.stack([FLAT["u1"], FLAT["u2"]], 1), "terminated": FLAT["done"] > 0}
    assert_same_episodes(corpus, [{k: v[rows] for k, v in whole.items()} for rows in (slice(3), slice(3, 5))])
    assert [(each.key, each.metadata["number"]) for each in corpus] == [("7", 7), ("3", 3)]
    scanned = rollmill.scan(path)
    assert (scanned["episodes"], scanned["mapping"]["ends"]) == (2, [":done"])


def test_groups_in_a_file_are_episodes_and_picture_files_in_it_are_copied(tmp_path, url):
    pictures = frames(0, 4)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in (10, 2):
            group = file.create_group(f"runs/run_{number}")
            group.attrs["task"] = f"task {number}"
            group.update({"cmd": numbers(number, 4, 3), "sense/force": np.ones(5), "sense/pose": np.zeros((4, 7))})
            files = group.create_dataset("sense/cam", (4,), h5py.vlen_dtype(np.uint8))
            for row, frame in enumerate(pictures):
                files[row] = np.frombuffer(simplejpeg.encode_jpeg(frame, 95), np.uint8)
    columns = {"action": ":cmd[:2]", "observation": ":sense", "info/force": ":sense/force"}
    mapping = {"episodes": ":runs/run_*", "instruction": ":@task", "columns": columns}

    corpus, receipt = convert(tmp_path / "all.h5", url, mapping=mapping)

    assert [(each.key, each.instruction) for each in corpus] == [("runs/run_2", "task 2"), ("runs/run_10", "task 10")]
    assert set(corpus[0]) == {"action", "observation/pose", "observation/cam", "info/force"}
    assert_same_values(corpus[0]["action"], numbers(2, 4, 3)[:, :2])
    assert_same_values(corpus[0]["observation/cam"], pictures, lossy=True)
    assert receipt["columns"]["observation/cam"]["codec"] == "jpeg"
    assert rollmill.scan(tmp_path / "all.h5")["mapping"]["episodes"] == ":runs/run_*"


def timed(tmp_path, url, slow=(0.05, 0.15, 0.45, 0.55), **rule):
    """A fast sensor whose value is its time in milliseconds, in shuffled order, and a slow one that stalls."""
    fast = np.random.default_rng(0).permutation(np.arange(0, 600, 20))
    np.savez(tmp_path / "a.npz", fast=fast, slow=np.arange(len(slow)), slow_times=slow)
    columns = {"observation": {"from": ":fast", "time": ":fast", "time_unit": "ms"} | rule}
    columns["action"] = {"from": ":slow", "time": ":slow_times"}
    return convert(tmp_path / "a.npz", url, mapping={"fps": 10, "columns": columns})


def test_each_step_holds_the_latest_sample(tmp_path, url):
    (episode,), _ = timed(tmp_path, url)
    assert episode["observation"].tolist() == [40, 140, 240, 340, 440, 540]
    assert episode["action"].tolist() == [0, 1, 1, 1, 2, 3]


def test_the_receipt_tells_how_each_stream_lay_in_time(tmp_path, url):
    figures = {"rate": 6, "offset": 0.05, "gaps": 1, "longest_interval": 0.3, "oldest_held": 0.2}
    assert timed(tmp_path, url)[1]["streams"]["action"] == pytest.approx(figures)


def test_a_column_may_be_interpolated(tmp_path, url):
    assert timed(tmp_path, url, sample="interpolate")[0][0]["observation"].tolist() == [50, 150, 250, 350, 450, 550]


def test_every_sample_between_two_steps_is_kept_beside_its_time(tmp_path, url):
    (episode,), _ = timed(tmp_path, url, sample="all")
    assert [row.tolist() for row in episode["observation"][:2]] == [[0, 20, 40], [60, 80, 100, 120, 140]]
    assert episode["info/times/observation"][0].tolist() == [-0.05, -0.03, -0.01]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_age": 0.005}, r"latest sample of 'observation' is 0.010 s old"),
        ({"slow": [100, 101]}, r"clocks do not overlap: 'observation' lasts from 0.000 s to 0.580 s.*99.420 s later"),
    ],
)
def test_stale_samples_and_clocks_that_do_not_overlap_fail_with_the_figures(tmp_path, url, options, message):
    with pytest.raises(SourceError, match=message):
        timed(tmp_path, url, **options)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"action": "data.npz:actoins"}, "has no field 'actoins'. Did you mean 'actions'?"),
        ({"action": "joints.csv:j1,J2"}, "has no field 'J2'. Did you mean 'j2'?"),
        ({"action": "dta.npz:actions"}, "has no file 'dta.npz'. Did you mean 'data.npz'?"),
        ({"action": "data.npz:actions", "observation": "joints.csv:j1"}, "actions has 6, joints.csv:j1 has 18"),
        ({"action": "policy.pkl:actions"}, "is a pickle, which is never loaded.*numpy.savez"),
        ({"action": {"from": "data.npz:actions", "dtype": "int8"}}, "which int8 cannot"),
    ],
)
def test_a_mapping_that_does_not_fit_says_what_is_there(tmp_path, url, columns, message):
    write_take(tmp_path / "take", 1)
    (tmp_path / "take/policy.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(SourceError, match=message):
        convert(tmp_path / "take", url, mapping={"columns": columns})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colums:\n  action: a.npz:b", "line 1: a mapping has no key `colums`. Did you mean `columns`?"),
        ("columns:\n  action: {from: 'a.csv:b', time: 'a.csv:t'}", "needs `fps`"),
        ("fps: fast\ncolumns:\n  action: a.npy", "line 1: expected steps a second"),
        ("columns:\n  action: *.jpg", "line 2: not YAML.*Put quotes around"),
    ],
)
def test_a_mistake_in_a_mapping_is_named_with_its_line(tmp_path, url, text, message):
    (tmp_path / "lab.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        convert(tmp_path, url, mapping=tmp_path / "lab.yaml")


@pytest.mark.slow
def test_a_large_compressed_array_is_never_held_whole(tmp_path, url):
    values = np.repeat(np.arange(600, dtype=np.float32), 2**16).reshape(600, -1)
    np.savez_compressed(tmp_path / "a.npz", obs=values, actions=np.zeros(600), dones=np.arange(600) % 100 == 99)
    tracemalloc.start()
    try:
        corpus, _ = convert(tmp_path / "a.npz", url)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_same_values(corpus[5]["observation"], values[500:])


@pytest.mark.slow
def test_an_unknown_layout_points_to_scan_whose_draft_works_as_it_is(lab, tmp_path, url):
    with pytest.raises(SourceError, match="rollmill scan"):
        convert(lab.path, url)

    scanned = run_json("scan", lab.path, "--output", tmp_path / "lab.yaml")
    corpus, _ = convert(lab.path, url, mapping=tmp_path / "lab.yaml")

    assert {"name": "joints.csv:j1", "type": "float64", "count": 18, "rate": pytest.approx(30, 1e-3)} in scanned[
        "fields"
    ]
    for episode in lab.episodes:
        episode["observation/joints"] = episode.pop("observation/state")
    assert_same_episodes(corpus, lab.episodes, lab.lossy)
    assert [episode.instruction for episode in corpus] == lab.instructions
    with pytest.raises(ConflictError, match="may hold your edits"):
        rollmill.scan(lab.path, output=tmp_path / "lab.yaml")


@pytest.mark.slow
def test_a_draft_finds_each_episodes_files_by_its_name(tmp_path, url):
    for number in (1, 10):
        (tmp_path / f"lab/cam/ep{number}").mkdir(parents=True)
        np.savez(tmp_path / f"lab/ep{number}.npz", cmd=numbers(number, 3, 2))
        for row, frame in enumerate(frames(number, 3)):
            (tmp_path / f"lab/cam/ep{number}/{row}.jpg").write_bytes(simplejpeg.encode_jpeg(frame, 95))
    mapping = rollmill.scan(tmp_path / "lab")["mapping"]
    assert mapping == {"episodes": "ep*.npz", "columns": {"action": ":cmd", "observation/cam": "cam/{name}/*.jpg"}}
    assert_same_values(
        convert(tmp_path / "lab", url, mapping=mapping)[0][1]["observation/cam"], frames(10, 3), lossy=True
    )


READER = """
from rollmill.formats import Entry, EpisodeData, Plan, Source, video_column

class Clips(Source):
    format = "clips"

    @classmethod
    def detect(cls, candidate):
        return candidate.location if "front.mp4" in candidate.children else None

    def plan(self):
        return Plan([Entry(key, "1", 1) for key in "ab"])

    def read(self, entry):
        return EpisodeData(entry.key, {"observation": video_column(self.location / "front.mp4")}, 6)
"""


def test_a_format_in_the_current_folder_needs_no_install_on_ray(tmp_path, url, monkeypatch, shared_ray):
    write_take(tmp_path / "take", 1)
    (tmp_path / "clips_reader.py").write_text(READER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    report = rollmill.convert("take", url, format="clips_reader:Clips", task_size=1, progress=False)

    assert (report["converted"], report["datasets"][0]["columns"]["observation"]["codec"]) == (2, "video:h264")
    with pytest.raises(UsageError, match="code is never run because a corpus names it"):
        rollmill.verify(url, against_sources=True, workers=0)
    assert rollmill.verify(url, against_sources=True, format="clips_reader:Clips", workers=0)["ok"]


@pytest.mark.slow
def test_a_draft_tells_steps_from_episodes(tmp_path):
    for take in ("a/take_1", "a/take_2", "b"):
        (tmp_path / take).mkdir(parents=True)
    for step in range(4):
        for take in ("take_1", "take_2"):
            np.savez(tmp_path / f"a/{take}/step_{step}.npz", action=np.ones(7), q=np.ones(9))
    (tmp_path / "b/ep_1.json").write_text(json.dumps({"steps": [{"action": [1, 2], "q": [3, 4]}] * 4}))

    files, records = rollmill.scan(tmp_path / "a"), rollmill.scan(tmp_path / "b")

    assert (files["episodes"], files["mapping"]["columns"]["action"]) == (2, "step_*.npz:action")
    assert (records["episodes"], records["mapping"]["columns"]["action"]) == (1, ":steps/action")


@pytest.mark.slow
def test_numbers_that_a_file_holds_as_text_are_a_warning(tmp_path, url):
    (tmp_path / "a.jsonl").write_text('{"grip": "0.5"}\n{"grip": "0.75"}\n')
    _, receipt = convert(tmp_path / "a.jsonl", url, mapping={"columns": {"action": ":grip"}})
    assert "'grip' looks like numbers, and is stored as text" in receipt["warnings"][0]


def test_an_empty_row_of_a_vector_is_no_sample(tmp_path, url):
    (tmp_path / "a.jsonl").write_text('{"t": 0, "x": [10, 1]}\n{"t": 0.1}\n{"t": 0.2, "x": [30, 1]}\n')
    columns = {"action": {"from": ":x[0]", "sample": "interpolate"}, "observation": ":x[0]"}
    (episode,), _ = convert(tmp_path / "a.jsonl", url, mapping={"fps": 10, "time": ":t", "columns": columns})
    assert (episode["action"].tolist(), episode["observation"].tolist()) == ([[10], [20], [30]], [[10], [10], [30]])


def test_numbered_fields_and_files_go_by_their_numbers(tmp_path, url):
    (tmp_path / "take/q").mkdir(parents=True)
    with h5py.File(tmp_path / "take/a.h5", "w") as file:
        file.update({f"cmd{number}": np.full(4, number) for number in (1, 2, 10)})
        file["task"] = "lift"
    for time in (0.05, 0.25, 0.5, 1.0):
        np.save(tmp_path / f"take/q/{time}.npy", time)
    mapping = {"instruction": "a.h5: task", "columns": {"action": "a.h5:cmd*", "observation": "q/*.npy"}}

    (episode,), _ = convert(tmp_path / "take", url, mapping=mapping)

    assert (episode["action"][0].tolist(), episode["observation"].tolist()) == ([1, 2, 10], [0.05, 0.25, 0.5, 1])
    assert episode.instruction == "lift"
    assert rollmill.scan(tmp_path / "take/a.h5")["mapping"]["columns"]["action"] == ":cmd1,cmd2,cmd10"


@pytest.mark.parametrize(
    ("times", "warning"),
    [
        ([0, 0.1, 0.2, 0, 0.1, 0.2], "jump far back"),
        ([1.7e9] * 4, "are repeated"),
        ([0, 10, 20], "held for 20 steps or more"),
        (np.arange(20) / 1e4, "Hardly any samples"),
    ],
)
def test_a_clock_that_loses_or_stretches_samples_is_a_warning(tmp_path, url, times, warning):
    np.savez(tmp_path / "a.npz", t=times)
    _, receipt = convert(tmp_path / "a.npz", url, mapping={"fps": 10, "time": ":t", "columns": {"action": ":t"}})
    assert warning in receipt["warnings"][0]


def test_flat_arrays_that_do_not_fit_their_episodes_are_not_passed_over(tmp_path, url):
    np.savez(tmp_path / "a.npz", obs=np.arange(7), next_obs=np.ones(7), last=[2, 4, 6], ok=[0, 1])
    mapping = {"offsets": ":last", "columns": {"action": ":obs", "observation": {"from": ":obs", "final": ":next_obs"}}}
    with pytest.raises(SourceError, match="'ok' has 2 values, for 3 episodes of 7 steps"):
        convert(tmp_path / "a.npz", tmp_path / "other", mapping=mapping | {"success": ":ok"})
    warnings = " ".join(convert(tmp_path / "a.npz", url, mapping=mapping)[1]["warnings"])
    assert "every cut is one row early" in warnings
    assert "':next_obs' is not 'obs' one step later" in warnings


@pytest.mark.slow
def test_the_final_picture_may_be_in_another_codec_than_those_before_it(tmp_path, url):
    pictures, path = frames(0, 4, 16, 16), tmp_path / "a.zarr"
    zarr.open_group(path, zarr_format=2)["act"] = np.ones(3)
    add_pictures(path, "obs", pictures[:-1], "imagecodecs_jpeg2k", imagecodecs.jpeg2k_encode)
    add_pictures(path, "next", pictures[1:], "imagecodecs_jpegxl", imagecodecs.jpegxl_encode)
    columns = {"action": ":act", "observation/image": {"from": ":obs", "final": ":next"}}

    (episode,), _ = convert(path, url, mapping={"columns": columns})

    np.testing.assert_array_equal(episode["observation/image"], pictures)


def test_a_dict_in_an_npy_file_is_named_as_a_pickle(tmp_path, url):
    np.save(tmp_path / "a.npy", {"actions": [1]})
    with pytest.raises(SourceError, match="is a pickle"):
        convert(tmp_path / "a.npy", url, mapping={"columns": {"action": ":actions"}})


def test_a_field_without_its_colon_is_told_so(tmp_path, url):
    np.savez(tmp_path / "a.npz", obs=np.ones(3), actions=np.ones(3))
    with pytest.raises(SourceError, match="has a colon before it, as in ':actions'"):
        convert(tmp_path / "a.npz", url, mapping={"columns": {"action": "actions"}})


def test_an_optional_column_that_is_absent_is_a_warning(tmp_path, url):
    np.savez(tmp_path / "a.npz", obs=np.ones(3), actions=np.ones(3))
    columns = {"action": ":actions", "observation": {"from": ":ob", "optional": True}}
    _, receipt = convert(tmp_path / "a.npz", url, mapping={"columns": columns})
    assert "lack the optional 'observation'" in receipt["warnings"][0]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize("task_size", [1, "1MB"])
def test_a_star_that_finds_another_order_in_some_files_is_a_warning(tmp_path, url, task_size):
    source = write_files(tmp_path / "lab", {"1.csv": "jx,jy\n1,2\n", "2.csv": "jy,jx\n2,1\n"})
    mapping = {"episodes": "*.csv", "columns": {"action": ":j*", "observation": ":jx,jy"}}
    (warning,) = convert(source, url, mapping=mapping, task_size=task_size)[1]["warnings"]
    assert "'action' joins jx, jy in some episodes, and jy, jx in others" in warning


def test_text_files_give_tables_and_labels(tmp_path, url):
    source = write_files(
        tmp_path / "lab", {"a.txt": "1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", "ok.txt": "0\n", "n.txt": "42"}
    )
    (episode,), _ = convert(
        source, url, mapping={"success": "ok.txt", "seed": "n.txt", "columns": {"action": "a.txt:*"}}
    )
    assert (episode["action"].tolist(), episode.success, episode.seed) == ([[1, 2], [3, 4]], False, 42)


@pytest.mark.parametrize(("word", "success"), [("Y", True), ("1.0", True), ("n", False), ("Failure", False)])
def test_a_word_for_success_means_the_same_in_a_source_and_in_a_table_of_labels(tmp_path, url, word, success):
    source = write_files(tmp_path / "lab", {"a.csv": "u\n1\n", "ok.txt": word})
    (episode,), _ = convert(source, url, mapping={"success": "ok.txt", "columns": {"action": "a.csv:u"}})
    assert episode.success is success

    write_files(tmp_path, {"labels.csv": f"id,success\n{episode.id},{word}\n"})
    rollmill.relabel(url, success=not success, ids=[episode.id])
    rollmill.relabel(url, labels=tmp_path / "labels.csv")
    assert rollmill.open(url)[0].success is success


def test_a_field_or_file_is_never_silently_taken_for_plain_text(tmp_path, url):
    source = write_files(tmp_path / "lab", {"1.csv": "u,task\n1,lift\n", "meta.yaml": "operator: a"})
    mapping = {"episodes": "*.csv", "instruction": "task", "columns": {"action": ":u"}}
    with pytest.raises(SourceError, match=r"meta\.yaml is of a kind that a mapping cannot read"):
        convert(source, url, mapping=mapping | {"metadata": "meta.yaml"})
    _, receipt = convert(
        source, tmp_path / "other", mapping=mapping | {"metadata": {"all": "meta.yaml", "arm": "v1.2"}}
    )
    file, field = receipt["warnings"]
    assert "'meta.yaml' is stored as plain text" in file
    assert "write ':task'" in field


def test_a_draft_takes_the_times_in_the_names_of_pictures(tmp_path, url):
    jpegs = [simplejpeg.encode_jpeg(np.full((16, 16, 3), 40 * number, np.uint8)) for number in range(4)]
    files = {f"top/{1_700_000_000_000 + 100 * number}.jpg": jpeg for number, jpeg in enumerate(jpegs)}
    files["cmd.csv"] = "time,u\n" + "".join(f"{1_700_000_000 + step / 20},{step}\n" for step in range(7))
    source = write_files(tmp_path / "lab", files)
    (episode,), _ = convert(source, url, mapping=rollmill.scan(source)["mapping"])
    assert np.rint(episode["observation/top"][:, 0, 0, 0] / 40).tolist() == [0, 0, 1, 1, 2, 2, 3]


def test_a_draft_names_a_file_of_one_array_by_its_folder(tmp_path):
    for name in ("actions/ep_0", "actions/ep_1", "states/ep_0", "states/ep_1"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.zeros((3, 2)))
    assert rollmill.scan(tmp_path)["mapping"]["columns"] == {"action": ":", "observation": "../states/{name}.npy"}


def test_a_pattern_that_finds_two_videos_is_refused_before_any_is_decoded(tmp_path, url):
    source = write_files(tmp_path / "lab", {"a.csv": "u\n1\n2\n", "top.mp4": "", "top_old.mp4": ""})
    with pytest.raises(SourceError, match="several videos that match one field"):
        convert(source, url, mapping={"columns": {"action": "a.csv:u", "observation": "top*.mp4"}})

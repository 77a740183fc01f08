"""Numbers keep their texts, sidecars describe the export, relabels arrive, and videos hold exactly their rows."""

import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support.sources.lerobot import CAMERA, V2_PATHS, editing, write_lerobot, write_lines, write_table
from support.sources.rlds import write_rlds
from support.sources.robomimic import write_robomimic
from support.videos import KINDS, moving_frames, packets_of, read_video, write_video

import rollmill

VERSIONS = ["lerobot", "lerobot-v2.1"]
SAID, VALID = "annotation.human.action.task_description", "annotation.human.validity"
ARMS = {"left": {"start": 0, "end": 1}, "right": {"start": 1, "end": 3}}
MODALITY = {"state": ARMS, "action": ARMS, "annotation": {"human.action.task_description": {}, "human.validity": {}}}
STEPS = 4


def write_groot(root, tasks, said, subtasks=("reach", "grip"), **columns):
    """Episode n does `said[n]`: one text, or one for each step. Its subtasks are none, reach, grip and grip."""
    (root / "meta").mkdir(parents=True, exist_ok=True)
    records = []
    for number, texts in enumerate(said):
        numbers = [tasks.index(text) for text in np.broadcast_to(texts, STEPS)]
        rows = {"action": [[1.0, 2.0, 3.0]] * STEPS, "observation.state": [[4.0, 5.0, 6.0]] * STEPS}
        rows |= {"task_index": numbers, SAID: numbers, VALID: [tasks.index("valid")] * STEPS}
        rows |= {"subtask_index": [-1, *map(subtasks.index, ["reach", "grip", "grip"])]}
        table = pa.table(rows | {"timestamp": np.arange(STEPS, dtype="f4") / 10} | columns)
        write_table(root / V2_PATHS["data_path"].format(episode_chunk=0, episode_index=number), table)
        records.append({"episode_index": number, "tasks": sorted({tasks[n] for n in numbers}), "length": STEPS})
    features = {key: {"dtype": "int64", "shape": [1]} for key in ("task_index", SAID, VALID, "subtask_index")}
    features |= {key: {"dtype": "float64", "shape": [3], "names": list("xyz")} for key in list(rows)[:2]}
    info = {"codebase_version": "v2.0", "fps": 10, "features": features, **V2_PATHS}
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/modality.json").write_text(json.dumps(MODALITY))
    write_lines(root / "meta/episodes.jsonl", records)
    write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": text} for n, text in enumerate(tasks)])
    write_table(root / "meta/subtasks.parquet", pa.table({"subtask_index": [0, 1], "__index_level_0__": subtasks}))
    return root


@pytest.fixture
def groot(tmp_path):
    return write_groot(tmp_path / "groot", ["pear", "valid", "unused", "meat"], ["pear", "meat"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def convert(source, url, **options):
    return rollmill.convert(source, url, workers=0, **options)


def export(url, out, format="lerobot-v2.1", **options):
    return rollmill.export(url, out, format=format, workers=0, **options)


def rows_of(root):
    return pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))


def document(root, name):
    return json.loads((root / f"meta/{name}.json").read_text())


def texts_of(root, key, table="task"):
    """Each row's text, looked up by position as LeRobot does."""
    (file,) = root.glob(f"meta/{table}s.*")
    if file.suffix == ".jsonl":
        records = list(map(json.loads, file.read_text().splitlines()))
    else:
        records = pq.read_table(file).to_pylist()
    assert [record[f"{table}_index"] for record in records] == list(range(len(records)))
    texts = {-1: None} | {number: record[table] for number, record in enumerate(records)}
    return [texts[number] for number in rows_of(root)[key].to_pylist()]


def relabel(url, text, episode=0):
    with rollmill.edit(url) as edit:
        edit.relabel([rollmill.open(url)[episode].id], instruction=text)


@pytest.mark.slow
@pytest.mark.parametrize("format", VERSIONS)
def test_texts_survive_a_merge_of_different_tables_a_selection_and_a_round_trip(groot, url, tmp_path, out, format):
    other = write_groot(tmp_path / "other", ["valid", "salt", "pear"], ["salt", "pear"], subtasks=("grip", "reach"))
    convert([groot, other], tmp_path / "parts")
    convert(tmp_path / "parts", url)
    export(url, tmp_path / "first", format, where="instruction != 'meat'")
    convert(tmp_path / "first", tmp_path / "again")

    export(tmp_path / "again", out, format)

    for root in (tmp_path / "first", out):
        assert texts_of(root, SAID) == texts_of(root, "task_index") == np.repeat(["pear", "salt", "pear"], 4).tolist()
        assert set(texts_of(root, VALID)) == {"valid"}
        assert texts_of(root, "subtask_index", "subtask") == [None, "reach", "grip", "grip"] * 3
        assert document(root, "modality") == MODALITY
        assert document(root, "info")["total_tasks"] == 3
        assert document(root, "stats")[SAID]["max"] == [max(rows_of(root)[SAID].to_pylist())]


@pytest.mark.slow
def test_a_table_that_grows_or_is_renumbered_on_the_second_night(groot, url, out):
    convert(groot, url)
    write_groot(groot, ["salt", "meat", "pear", "valid"], ["pear", "meat", "salt"], subtasks=("grip", "reach"))
    convert(groot, url, limit=1)  # The second episode still has the old numbers.
    export(url, out)
    assert texts_of(out, SAID)[::4] == ["pear", "meat"]
    assert texts_of(out, "subtask_index", "subtask")[1::4] == ["reach", "reach"]

    convert(groot, url)
    tasks = groot / "meta/tasks.jsonl"
    tasks.write_text(tasks.read_text().replace("valid", "checked"))  # No episode lists it, and no other file changes.
    convert(groot, url)
    export(url, out, overwrite=True)

    assert (texts_of(out, SAID)[::4], set(texts_of(out, VALID))) == (["pear", "meat", "salt"], {"checked"})


def test_a_gap_or_an_unknown_number_gets_no_other_text(tmp_path, url, out):
    source = write_groot(tmp_path / "groot", ["pear", "valid"], ["pear"], **{VALID: [1, None, 7, 1]})
    assert "number 7" in " ".join(convert(source, url)["datasets"][0]["warnings"])

    assert "info/annotation/human/validity" in export(url, out)["filled"]
    assert texts_of(out, VALID) == ["valid", "", "", "valid"]


def forget_texts(episode):
    """An episode as it was converted before texts were kept."""
    episode.metadata = {}
    return episode


def test_numbers_whose_texts_the_corpus_lacks_are_reported_and_point_nowhere(groot, url, out):
    convert(groot, url, transform=forget_texts)

    left_out = export(url, out)["left_out"]

    assert {"info/annotation/human/validity", "meta/subtasks", "entries of meta/modality.json"} <= set(left_out)
    assert {SAID, VALID}.isdisjoint(rows_of(out).column_names)
    assert document(out, "modality") == {"state": ARMS, "action": ARMS}


@pytest.mark.slow
def test_an_annotation_that_nothing_calls_a_pointer_stays_a_number(tmp_path, url, out):
    source = write_groot(tmp_path / "groot", ["unused", "pear", "valid"], ["pear"], **{"annotation.stars": [2] * 4})
    (source / "meta/modality.json").unlink()
    with editing(source / "meta/info.json") as info:
        info["features"]["annotation.stars"] = {"dtype": "int64", "shape": [1]}
    convert(source, url)
    export(url, out)
    assert (rows_of(out)["annotation.stars"].to_pylist(), texts_of(out, VALID)) == ([2] * 4, ["valid"] * 4)


def reverse_actions(episode):
    episode["action"] = episode["action"][:, ::-1]
    return episode


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"drop": "action"}, {"transform": reverse_actions}])
def test_slices_and_names_of_a_changed_vector_are_left_out_also_after_an_idle_night(groot, url, out, change):
    for _ in range(2):
        convert(groot, url, subsample=2, **change)

    assert "action.left, action.right" in export(url, out)["left_out"]["entries of meta/modality.json"]
    assert document(out, "modality") == {"state": ARMS, "annotation": MODALITY["annotation"]}
    features = document(out, "info")["features"]
    assert (features["observation.state"]["names"], features.get("action", {}).get("names")) == (list("xyz"), None)


@pytest.mark.slow
def test_renamed_columns_take_their_slices_and_texts_along(groot, url, out):
    convert(groot, url, rename={"observation/state": "observation/joints", "info/annotation/human/validity": "info/ok"})
    export(url, out)

    modality = document(out, "modality")
    assert modality["state"]["left"] == ARMS["left"] | {"original_key": "observation.joints"}
    assert modality["annotation"]["human.validity"] == {"original_key": "ok"}
    assert set(texts_of(out, "ok")) == {"valid"}


@pytest.mark.slow
def test_only_what_all_datasets_agree_on_is_in_the_modality_file(groot, tmp_path, url, out):
    other = write_groot(tmp_path / "other", ["valid", "salt"], ["salt"])
    with editing(other / "meta/modality.json") as modality:
        modality["action"]["left"]["end"] = 2
    convert([groot, other], url)

    assert export(url, out)["left_out"]["entries of meta/modality.json"].startswith("action.left:")
    assert document(out, "modality")["action"] == {"right": ARMS["right"]}


@pytest.mark.slow
@pytest.mark.parametrize("format", VERSIONS)
def test_a_relabel_reaches_tasks_annotations_and_text_and_spares_other_tasks(tmp_path, url, out, format):
    said = ["pear", ["pear", "pear", "meat", "meat"], ["pear", "meat", "meat", "meat"]]
    convert(write_groot(tmp_path / "groot", ["pear", "valid", "meat"], said, prompt=["pear", "", "x", "pear"]), url)
    relabel(url, "plum", 0)
    relabel(url, "fig", 1)
    with rollmill.edit(url) as edit:
        edit.remove_steps(8, 9)  # What is left starts with another task, which is no relabel.

    export(url, out, format)

    assert texts_of(out, "task_index") == texts_of(out, SAID) == ["plum"] * 4 + ["fig"] * 2 + ["meat"] * 5
    assert rows_of(out)["prompt"].to_pylist()[::4] == ["plum", "fig", ""]
    assert set(texts_of(out, VALID)) == {"valid"}


@pytest.mark.slow
@pytest.mark.parametrize("text", ["plum", None])
@pytest.mark.parametrize("format", ["minari", "robomimic", "lerobot"])
@pytest.mark.parametrize("source", ["rlds", "libero", "groot"])
def test_no_export_keeps_a_former_instruction(groot, tmp_path, url, source, format, text):
    path, old = groot, "pear"
    if source == "rlds":
        path, old = write_rlds(tmp_path, shards=[("train", 1)]).path, "task 0"
    elif source == "libero":
        path = write_robomimic(tmp_path, demos=[1], picture=None).path
        with h5py.File(path, "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": old})
            file["data/demo_1"].attrs["ep_meta"] = json.dumps({"lang": old})
    convert(path, url, limit=1)
    relabel(url, text)

    export(url, tmp_path / "out-v0", format)

    convert(tmp_path / "out-v0", tmp_path / "again")
    again = rollmill.open(tmp_path / "again")
    (dataset,), (episode,) = again.datasets.values(), again
    assert (episode.instruction or None) == text
    assert old not in str([dataset.metadata, episode.metadata, [episode[name].tolist() for name in episode]])


@pytest.mark.slow
def test_a_users_own_column_follows_a_relabel_and_nothing_else(url, tmp_path):
    with rollmill.Writer(url) as writer:
        for tasks in (["id 1", "id 1"], ["id 2", "id 2"], ["up", "down"]):
            writer.add({"observation": [0.0, 1.0], "action": [0, 1], "info/task": tasks}, instruction="go")
    relabel(url, "stop", 1)
    relabel(url, "stop", 2)

    report = export(url, tmp_path / "out", "lerobot")

    assert texts_of(tmp_path / "out", "task_index") == ["id 1", "id 1", "stop", "stop", "up", "down"]
    assert "episode instruction" in report["left_out"]


@pytest.mark.slow
def test_a_label_of_success_or_a_cut_leaves_a_users_own_tasks(url, out):
    with rollmill.Writer(url) as writer:
        for task in ("id 1", "id 2"):
            writer.add({"action": [0, 1], "info/task": [task, task]}, instruction="go")
    with rollmill.edit(url) as edit:
        edit.relabel([rollmill.open(url)[0].id], success=True)
        edit.remove_steps(3, 4)

    export(url, out)

    assert texts_of(out, "task_index") == ["id 1", "id 1", "id 2"]


@pytest.mark.slow
def test_a_copy_keeps_a_users_own_changing_texts(url, tmp_path, out):
    with rollmill.Writer(tmp_path / "original") as writer:
        writer.add({"action": [0, 1], "info/language_instruction": ["left", "right"]}, instruction="tidy")
    convert(tmp_path / "original", url)

    export(url, out)

    assert rows_of(out)["language_instruction"].to_pylist() == ["left", "right"]


@pytest.fixture
def missions(tmp_path):
    """A Minari dataset whose first episode changes its mission half way."""
    with rollmill.Writer(tmp_path / "written") as writer:
        for texts in ("aabbb", "ccccc"):
            columns = {"observation/mission": list(texts), "action": [0, 1, 0, 1], "reward": [1.0] * 4}
            writer.add(columns, metadata={"rewards_sum": 4.0})
    export(tmp_path / "written", tmp_path / "missions-v0", "minari")
    return tmp_path / "missions-v0"


@pytest.mark.slow
def test_a_cut_that_leaves_another_mission_first_is_no_relabel(missions, url, out):
    convert(missions, url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 2)

    export(url, out)

    assert rows_of(out)["observation.mission"].to_pylist() == list("bbcccc")


@pytest.mark.slow
def test_a_relabel_reaches_an_episode_whose_first_task_was_cut_away(tmp_path, url, out):
    convert(write_groot(tmp_path / "groot", ["pear", "valid", "meat"], [["pear", "pear", "meat", "meat"]]), url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 2)
    relabel(url, "plum")

    export(url, out)

    assert texts_of(out, "task_index") == texts_of(out, SAID) == ["plum", "plum"]


@pytest.mark.slow
def test_minaris_totals_describe_what_was_exported(missions, url, out):
    convert(missions, url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 1)

    assert "episode metadata" in export(url, out, "robomimic")["changed"]
    export(url, out.with_name("one"), "replay-buffer", where="instruction = 'c'")

    with h5py.File(out) as file:
        found = [(demo.attrs["total_steps"], demo.attrs.get("rewards_sum")) for demo in file["data"].values()]
        assert (found, file["data"].attrs["total_steps"]) == ([(3, None), (4, 4.0)], 7)
    stated = json.loads((out.with_name("one") / ".zattrs").read_text())
    assert (stated["total_episodes"], stated["total_steps"]) == (1, 4)


@pytest.mark.slow
def test_messages_are_lists_again_and_start_at_the_rows_that_they_started_at(tmp_path, url, out):
    row = [{"role": "user", "content": text, "timestamp": time} for text, time in [("a", 0.0), ("b", 0.2)]]
    source = write_groot(tmp_path / "groot", ["pear", "valid"], ["pear"], language_persistent=[row] * STEPS)
    convert(source, url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 1)

    export(url, out, "lerobot")

    messages = rows_of(out)["language_persistent"][2].as_py()
    assert [(m["content"], round(m["timestamp"], 6)) for m in messages] == [("a", -0.1), ("b", 0.1)]
    assert document(out, "info")["features"]["language_persistent"]["dtype"] == "language"


def test_odd_columns_are_exported_renamed_or_left_out(url, out):
    odd = {"info/wide": np.ones(2, np.longdouble), "info/complex": np.ones(2, complex)}
    with rollmill.Writer(url) as writer:
        writer.add({"action": [0, 1], "info/language_events": ["a\0b", "[1]"], **odd})

    assert set(export(url, out, "lerobot")["left_out"]) == set(odd)
    assert rows_of(out)["language_events_"].to_pylist() == ["a\0b", "[1]"]


@pytest.mark.slow
@pytest.mark.parametrize("format", VERSIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_videos_hold_exactly_their_rows_pixels_and_no_edit_list(tmp_path, url, out, kind, format):
    convert(write_lerobot(tmp_path, kind=kind, lengths=(7, 5, 9, 11), per_file=(4, 4)).path, url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(13, 15)

    report = export(url, out, format)

    files = sorted(out.glob("videos/**/*.mp4"))
    expected = np.concatenate([episode["observation/images/top"] for episode in rollmill.open(url)])
    assert_array_equal(np.concatenate([read_video(file) for file in files]), expected)
    assert sum(len(packets_of(file)) for file in files) == len(expected) == 30
    assert "lossless" in report["changed"]["observation/images/top"]
    for file in files:
        assert b"elst" not in file.read_bytes().rpartition(b"moov")[2]
        with av.open(file) as video:
            times = [frame.time for frame in video.decode(video=0)]
        assert times == pytest.approx(np.arange(len(times)) / 30)


@pytest.mark.parametrize(("format", "per_video"), [("lerobot", 4), ("lerobot-v2.1", 1)])
@pytest.mark.parametrize("kind", ["h264-b-frames", "hevc-open-gop"])
def test_packets_are_copied_where_they_need_no_other_frames(tmp_path, url, out, kind, format, per_video):
    source = write_lerobot(tmp_path, kind=kind, per_file=(4, per_video)).path
    convert(source, url)

    assert "observation/images/top" not in export(url, out, format)["changed"]

    def packets(root):
        return [packet for file in sorted(root.glob(f"videos/**/{CAMERA}/**/*.mp4")) for packet in packets_of(file)]

    assert packets(out) == packets(source)
    assert len(packets(out)) == 27


@pytest.mark.slow
@pytest.mark.parametrize("is_depth", [False, True])
def test_deep_pixels_stay_exact_in_a_trimmed_video(tmp_path, url, out, is_depth):
    source = write_lerobot(tmp_path, "v2.1", lengths=(9,), kind="h264")
    if is_depth:
        codes = moving_frames(9)[..., 0].astype(np.uint16) * 16
        write_video(source.fragile, codes, "hevc-open-gop", 30, pixels="gray12le", given="gray12le")
        with editing(source.path / "meta/info.json") as info:
            info["features"][CAMERA]["info"] = {"is_depth_map": True}
    else:
        write_video(source.fragile, moving_frames(9), "av1", 30, pixels="yuv420p10le")
    convert(source.path, url, rename={"observation/images/top": "observation/depth"} if is_depth else None)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 1)

    assert "lossless" in str(export(url, out, "lerobot")["changed"])

    convert(out, tmp_path / "again")
    np.testing.assert_equal(rollmill.open(tmp_path / "again")[0]["observation"], rollmill.open(url)[0]["observation"])


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
def test_the_info_file_names_the_pixel_format_of_copied_video(tmp_path, url, out, pixels):
    source = write_lerobot(tmp_path, "v2.1", lengths=(9,), kind="h264")
    write_video(source.fragile, moving_frames(9), "h264", 30, pixels=pixels)
    convert(source.path, url)

    export(url, out)

    assert document(out, "info")["features"][CAMERA]["info"]["video.pix_fmt"] == pixels


@pytest.mark.slow
def test_a_relabelled_episode_follows_a_renumbered_source(groot, url, out):
    convert(groot, url)
    relabel(url, "plum")
    write_groot(groot, ["meat", "pear", "valid"], ["pear", "meat"], subtasks=("grip", "reach"))
    convert(groot, url)

    export(url, out)

    assert (texts_of(out, SAID)[::4], set(texts_of(out, VALID))) == (["plum", "meat"], {"valid"})
    assert texts_of(out, "subtask_index", "subtask")[1::4] == ["reach", "reach"]


def test_a_replay_buffer_says_which_numbers_lose_their_texts(groot, url, out):
    convert(groot, url)

    left_out = export(url, out, "replay-buffer")["left_out"]

    bare = {name.removeprefix("the texts of info/") for name in left_out if name.startswith("the texts of")}
    assert bare == {SAID.replace(".", "/"), VALID.replace(".", "/"), "subtask_index"}

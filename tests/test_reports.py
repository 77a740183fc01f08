"""Real reports have exactly the fields and types that are declared, and so documented."""

import inspect
import json
import subprocess
import sys
import typing
from pathlib import Path
from types import UnionType

import h5py
import numpy as np
import pytest

import rollmill
import rollmill.errors
from rollmill.cli.commands.declaration import COMMANDS
from rollmill.pipelines.jobs import JOBS, function_of, report_type_of

ROOT = Path(__file__).parents[1]
HERE = {"workers": 0, "progress": False}


def misfits(value, hint, path, seen):
    """Where a value is not plain data of the declared type. Each field that it has is added to `seen`."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint is typing.Any:
        return []
    if origin in (UnionType, typing.Union):
        return min((misfits(value, member, path, seen) for member in members), key=len)
    if origin is typing.Literal:
        return [] if value in members else [f"{path} is {value!r}, not one of {members}"]
    kind = dict if typing.is_typeddict(hint) else origin or hint
    if type(value) is not kind and (kind, type(value)) != (float, int):
        return [f"{path} is {value!r}, not {hint}"]
    if typing.is_typeddict(hint):
        fields = typing.get_type_hints(hint)
        seen.update((hint.__name__, name) for name in value)
        wrong = [f"{path}.{name} is not declared" for name in value.keys() - fields.keys()]
        wrong += [f"{path}.{name} is missing" for name in hint.__required_keys__ - value.keys()]
        parts = [(value[name], fields[name], f"{path}.{name}") for name in value.keys() & fields.keys()]
        return wrong + [line for part in parts for line in misfits(*part, seen)]
    parts = []
    if origin is list:
        parts = [(item, members[0]) for item in value]
    elif origin is dict:
        parts = [part for pair in value.items() for part in zip(pair, members, strict=True)]
    return [line for item, member in parts for line in misfits(item, member, f"{path}[]", seen)]


def fields_under(hint):
    if not typing.is_typeddict(hint):
        return {field for member in typing.get_args(hint) for field in fields_under(member)}
    fields = typing.get_type_hints(hint)
    return {(hint.__name__, name) for name in fields}.union(*map(fields_under, fields.values()))


def fails_once(observation_space, action_space):
    calls = iter(range(10**6))
    return lambda observation: 1 // next(calls) % 2


def write_demos(path, count):
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(count):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = random.random((6, 2))
            demo["obs/front_image"] = random.integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
            demo["obs/force"] = np.array([0, 1, np.nan, 3, 4, 5])


def every_kind_of_report(folder):
    """Each job's name with a report of it, for several outcomes of most."""

    def call(job, *arguments, **keywords):
        taken = inspect.signature(function_of(job)).parameters
        keywords |= {name: value for name, value in HERE.items() if name in taken}
        return job, getattr(rollmill, job)(*arguments, **keywords)

    played, demos, sources = folder / "played", folder / "demos", folder / "sources"
    yield call("collect", "CartPole-v1", played, 4, dry_run=True)
    yield call("collect", "CartPole-v1", played, 4, policy=fails_once, max_failures=1)
    yield call("collect", "CartPole-v1", folder / "suite", 2, tasks=[{"name": "a"}], policy=fails_once, max_failures=1)
    yield call("status", played)
    yield call("doctor", played)
    yield call("report", folder / "suite", by="task")
    yield call("replay", played, env_kwargs={"sutton_barto_reward": True})
    yield call("tag", played, "start")
    yield call("annotate", played, "return_to_go")
    yield call("drop", played, "CartPole-v1", "return_to_go")
    yield call("cut", played, 2, 4)
    yield call("relabel", played, "true", success=True)
    yield call("relabel", played, labels=[{"id": "2", "grade": 1}, {"id": "?", "grade": 2}], skip_missing=True)
    yield call("amend", played, "CartPole-v1", {"fps": 50})
    yield call("diff", f"{played}@start", played)
    yield call("rename", played, "CartPole-v1", "pole")
    with rollmill.edit(played) as edit:
        edit.set_steps(0, {"reward": 2.0})
        edit.add_pair("pole/2", "pole/3")
        edit.relabel("pole/2", success=False)
        edit.trim("pole/3", 0, 7)
    yield "delete", edit.report
    with rollmill.edit(played) as edit:
        edit.update_votes(rollmill.open(played).pairs.table["id"][0].as_py(), (1, 0))
    yield "delete", edit.report
    yield call("trim", played, ids="pole/3", stop=5)
    yield call("delete", played, ids="pole/2", dry_run=True)
    yield call("capacity", played, episodes=2)
    yield call("remove", played, "pole")
    yield call("rollback", played, "start")
    yield call("log", played)
    (played / "shards/notes.txt").write_text("mine")
    yield call("gc", played, older_than=0, force=True)

    sources.mkdir()
    write_demos(sources / "lift.hdf5", 3)
    (sources / "broken.hdf5").write_bytes((sources / "lift.hdf5").read_bytes()[:2000])
    np.savez(folder / "timed.npz", cmd=np.ones(5), time=np.arange(5) / 10)
    yield call("scan", folder / "timed.npz")
    timed = {"fps": 5, "columns": {"action": {"from": ":cmd", "time": ":time"}}}
    yield call("convert", folder / "timed.npz", folder / "timed", mapping=timed)
    yield call("convert", sources, demos, dry_run=True)
    yield call("convert", sources, demos, on_error="skip")
    yield call("verify", demos, against_sources=True)
    yield call("verify", demos, since=0)
    yield call("info", demos)
    yield call("status", demos)
    yield call("stats", demos)
    yield call("lint", demos)
    yield call("query", demos, "SELECT * FROM episodes", limit=1)
    yield call("query", demos, "SELECT 1", output=folder / "rows.csv")
    yield call("card", demos)
    yield call("export", demos, folder / "buffer.zarr", format="replay-buffer")
    yield call("rechunk", folder / "buffer.zarr", chunk_length=5, dry_run=True)
    yield call("rechunk", folder / "buffer.zarr", folder / "copy.zarr", arrays="data/*", chunk_length=5)
    yield call("rechunk", folder / "buffer.zarr", auto="size", dry_run=True)
    yield call("optimize", demos, auto="size", dry_run=True)
    yield call("optimize", demos, images="jpeg:80", dry_run=True)
    yield call("optimize", demos, images="jpeg:80")
    yield call("relabel", demos, "true", success=True)
    write_demos(sources / "lift.hdf5", 2)
    yield call("convert", sources, demos, on_error="skip")
    for table in (demos / "shards").rglob("*.parquet"):
        table.write_bytes(b"damaged")
    yield call("verify", demos, repair=True)
    yield call("run", {"corpus": played, "steps": ["info", "log", "verify"]})
    with pytest.raises(rollmill.errors.UserCodeError) as failure:
        call("collect", "CartPole-v1", folder / "failed", 2, policy=fails_once)
    yield "collect", failure.value.report


@pytest.mark.slow
def test_real_reports_have_exactly_the_declared_fields(tmp_path):
    seen, jobs = set(), set()
    for job, report in every_kind_of_report(tmp_path):
        jobs.add(job)
        assert json.dumps(report)
        assert list(COMMANDS[job].render(report))
        if job == "run":
            for step in report["steps"]:
                own = {name: step.pop(name) for name in list(step) if name not in ("step", "status")}
                assert misfits({"status": step["status"], **own}, report_type_of(step["step"]), "step", seen) == []
        assert misfits(report, report_type_of(job), job, seen) == []
    assert jobs == set(JOBS)
    declared = set().union(*(fields_under(report_type_of(job)) for job in JOBS))
    # These take a cluster, or a clock that ran fast.
    edits = ("EditReport", "RelabelReport", "TrimReport")  # They share their counts, and no one job gives all.
    seen |= {(other, name) for kind, name in seen if kind in edits for other in edits}
    assert {name for _, name in declared - seen} == {"submission_id", "dashboard", "redated"}


@pytest.mark.parametrize("job", JOBS)
def test_a_command_renders_the_report_that_its_job_returns(job):
    assert typing.get_type_hints(COMMANDS[job].render)["report"] is report_type_of(job)
    assert "status" in report_type_of(job).__required_keys__


@pytest.mark.slow
def test_the_report_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/report_reference.py"], encoding="utf-8")
    assert (ROOT / "docs/reports.md").read_text() == written


def test_a_query_step_shows_values_that_are_not_text(tmp_path):
    rollmill.collect("CartPole-v1", tmp_path / "corpus", 1, **HERE)
    step = {"query": {"sql": "SELECT 0 AS none, count(*) AS some, NULL AS unknown FROM episodes"}}
    report = rollmill.run({"corpus": tmp_path / "corpus", "steps": [step]})
    assert list(COMMANDS["run"].render(report))[2].split() == ["0", "1"]

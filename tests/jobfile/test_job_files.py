import json
import os
import textwrap
import time

import pytest
from support import cli
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import SourceError, UsageError
from rollmill.pipelines.jobfile.steps import STEPS, options_of

NIGHTLY = """
    corpus: out
    workers: 0
    steps:
      - convert:
          limit: 3
          sources:
            - a
            - path: b
              name: 1.10
              limit: 1
              drop: [reward]
      - optimize:
      - verify
      - gc: {older-than: 7d}
"""


@pytest.fixture
def write(tmp_path):
    write_corpus(tmp_path / "a", name="first")
    write_corpus(tmp_path / "b", name="second")

    def write(text, encoding="utf-8", newline=None):
        (tmp_path / "job.yaml").write_text(textwrap.dedent(text).lstrip("\n"), encoding, newline=newline)
        return tmp_path / "job.yaml"

    return write


def statuses(report):
    return [(step["step"], step["status"]) for step in report["steps"]]


@pytest.mark.slow
def test_steps_run_in_order_with_options_per_source_and_paths_from_the_files_folder(write, tmp_path):
    report = rollmill.run(write(NIGHTLY))

    assert statuses(report) == [("convert", "done"), ("optimize", "done"), ("verify", "done"), ("gc", "done")]
    assert (report["status"], report["steps"][0]["converted"]) == ("done", 4)
    corpus = rollmill.open(tmp_path / "out")
    assert ids(corpus) == ["first/e0", "first/e1", "first/e2", "1.10/e0"]
    assert ["reward" in corpus[number].keys() for number in (0, 3)] == [True, False]  # noqa: SIM118


@pytest.mark.slow
def test_the_command_renders_each_step_and_two_runs_at_once_do_no_harm(write, tmp_path):
    runs = [cli.start("run", write(NIGHTLY)), cli.start("run", tmp_path / "job.yaml", "--json")]
    (text, errors), (as_json, more_errors) = (run.communicate() for run in runs)

    assert [run.returncode for run in runs] == [0, 0], errors + more_errors
    assert "verify: done\n  Checked 4 episodes" in text
    assert "Ran 4 of 4 steps" in text
    assert json.loads(as_json)["status"] == "done"
    assert len(rollmill.open(tmp_path / "out")) == 4
    assert rollmill.verify(tmp_path / "out")["ok"]


@pytest.mark.slow
def test_the_first_failure_stops_the_job_and_one_report_covers_every_step(write):
    job = write("""
        corpus: a
        steps:
          - verify
          - convert: {source: missing}
          - gc
    """)
    report = cli.run_json("run", job, status=1)

    assert statuses(report) == [("verify", "done"), ("convert", "failed"), ("gc", "not run")]
    assert (report["status"], report["error"]["code"]) == ("failed", SourceError.code)


def test_gc_never_follows_a_verify_that_found_a_fault(write, tmp_path):
    next((tmp_path / "a").glob("shards/*/steps.parquet")).write_bytes(b"damaged")
    report = rollmill.run(write("{corpus: a, steps: [verify, gc]}"))

    assert (report["status"], statuses(report)) == ("fault", [("verify", "fault"), ("gc", "not run")])


@pytest.mark.slow
def test_skipped_input_does_not_stop_the_job_but_shows_in_its_status(write):
    report = rollmill.run(write("{corpus: out, steps: [convert: {sources: [a, missing], on-error: skip}, verify]}"))

    assert (report["status"], statuses(report)) == ("partial", [("convert", "partial"), ("verify", "done")])


@pytest.mark.slow
def test_a_dry_run_changes_nothing(write, tmp_path):
    report = rollmill.run(write(NIGHTLY), dry_run=True)

    assert report["steps"][0]["remaining"] == 4
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_time_limit_is_for_all_steps_together(url):
    def slowly(episode):
        time.sleep(0.6)
        return episode

    write_corpus(url + "-source")
    steps = [{"convert": {"source": url + "-source", "transform": slowly}}, "verify"]
    report = rollmill.run({"corpus": url, "time_limit": "1s", "workers": 0, "steps": steps})

    assert (report["status"], statuses(report)) == ("stopped", [("convert", "stopped"), ("verify", "not run")])


def test_variables_fill_values_and_a_secret_stays_text_and_out_of_reports(write, s3, bucket, monkeypatch):
    monkeypatch.setenv("BUCKET", bucket)
    monkeypatch.setenv("PASSWORD", s3.options["secret"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    job = write(f"""
        storage_options: {{key: {s3.options["key"]}, secret: "${{PASSWORD}}"}}
        convert:
          source: a
          corpus: ${{BUCKET}}/corpus
          limit: ${{HOW_MANY:-2}}
    """)
    report = rollmill.run(job)

    assert report["steps"][0]["converted"] == 2
    assert s3.options["secret"] not in json.dumps(report)


@pytest.mark.parametrize(
    ("encoding", "newline", "indent"),
    [("utf-8-sig", "\r\n", " "), ("utf-16", "\r\n", " "), ("utf-8", "\r", " "), ("utf-8", "\n", "\xa0")],
)
@pytest.mark.slow
def test_files_as_editors_save_them_mean_the_same(write, tmp_path, encoding, newline, indent):
    text = "---\nx-small: &small {limit: 1}\ncorpus: out\nconvert:\n_<<: *small\n_source: a\n_name: é\n"
    rollmill.run(write(text.replace("_", indent), encoding, newline))

    assert ids(rollmill.open(tmp_path / "out")) == ["é/e0"]


@pytest.mark.parametrize("name", ["no", "007", "2026-05-01", "12", "1e3", "true", "'$5/$HOME'"])
@pytest.mark.slow
def test_a_name_is_what_was_typed(write, tmp_path, name):
    rollmill.run(write(f"convert: {{source: a, corpus: out, limit: 1, name: {name}}}"))

    assert ids(rollmill.open(tmp_path / "out")) == [name.strip("'") + "/e0"]


def test_a_piped_job_finds_paths_from_the_current_folder(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reading, writing = os.pipe()
    os.write(writing, b"{corpus: a, steps: [info]}")
    os.close(writing)

    assert rollmill.run(f"/dev/fd/{reading}")["steps"][0]["episodes"] == 4
    os.close(reading)


BOMB = "x-0: &a0 [1, 1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "corpus: out\nconvert:\n  source: a\n  imgaes: jpeg",
            "line 4: `convert` has no key `imgaes`. Did you mean `images`?",
        ),
        (
            "corpus: out\nconvert:\n  sources:\n  - path: a\n    limt: 1",
            "line 5: a source has no key `limt`. Did you mean `limit`?",
        ),
        (
            "corpus: out\nsteps:\n- convert: {source: a}\n- verfy",
            "line 4: a step has no key `verfy`. Did you mean `verify`?",
        ),
        ("corpus: out\nstep:\n- verify", "line 2: a job file has no key `step`. Did you mean `steps`?"),
        (
            "corpus: out\nconvert:\n  source: a\n  limit: many",
            "line 4: expected `limit` to be a whole number, found 'many'",
        ),
        ("corpus: out\nconvert:\n  source: a\n  source: b", "line 4: `source` is given twice"),
        ("corpus: out\nsteps:\n- convert:\n  source: a", "line 4: expected one job in each step, found also `source`"),
        ("corpus: out\nconvert: {source: a}\nverify:", "line 3: expected either `steps` or one job"),
        ("convert:\n  source: a", "line 1: `convert` needs `corpus`"),
        ("corpus: out\nconvert:\n  sources:\n  - name: a", "line 4: a source needs `path`"),
        ("corpus: out\ntime_limit: soon\nverify:", "line 2: Expected a duration"),
        ("corpus: ${NOT_SET_ANYWHERE}\nverify:", "line 1: the variable NOT_SET_ANYWHERE is not set"),
        ("corpus: out\nconvert:\n\tsource: a", "line 3: not YAML"),
        ("corpus: “out”\nverify:", "line 1: expected straight quotes"),
        ("corpus: out\nsteps: []", "line 2: expected a list of steps"),
        (
            "corpus: out\nverify: !!python/object/apply:os.mkdir [out]",
            "line 2: not YAML (a job file cannot have a tag)",
        ),
        ("corpus: out\nconvert:\n  source: a\n  where: !success", "line 4: not YAML (a job file cannot have a tag)"),
        ("corpus: out\nconvert:\n  source: a\n  drop: [*wrist*]", "Put quotes around text that starts with *"),
        ("verify:\ncorpus: $CORPUS", "line 2: write ${CORPUS} for the variable"),
        ('verify:\ncorpus: "s3://$BUCKET/corpus"', "line 2: write ${BUCKET} for the variable"),
        ("verify:\ncorpus: ${CORPUS:?}", "line 2: expected a variable as ${NAME}"),
        (
            "corpus: out\ncollect:\n  env: FrozenLake-v1\n  episodes: 1\n  env_kwargs:\n    is_slippery: no",
            'line 6: `no` is ambiguous here. Write false, or "no" for the text.',
        ),
        ("# only a comment", "found nothing"),
        pytest.param("[" * 5000, "nested more than 32 deep", id="deep"),
        pytest.param(BOMB, "aliases expand past", id="aliases"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_line_before_any_step_runs(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UsageError) as caught:
        rollmill.run(tmp_path / "job.yaml")

    assert message in str(caught.value)
    assert str(caught.value).startswith(str(tmp_path / "job.yaml"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", ['{secret: "hunter2}', "secret=hunter2"])
def test_a_mistake_near_a_secret_does_not_print_it(write, options):
    with pytest.raises(UsageError) as caught:
        rollmill.run(write(f"corpus: a\nverify:\nstorage_options: {options}"))

    assert "hunter2" not in str(caught.value)


def test_a_submitted_job_may_not_write_into_its_own_temporary_folder(write):
    with pytest.raises(UsageError, match="relative path 'out'"):
        rollmill.run(write("corpus: out\nverify:"), submit="http://127.0.0.1:9")


@pytest.mark.parametrize("job", STEPS)
def test_every_step_has_a_model_and_a_way_to_print_its_report(job):
    from rollmill.cli.commands.declaration import COMMANDS

    assert options_of(job)
    assert job in COMMANDS


@pytest.mark.slow
def test_every_command_that_changes_or_checks_a_corpus_is_a_step(write, tmp_path):
    text = """
        corpus: a
        workers: 0
        steps:
          - tag: {name: before}
          - relabel: {ids: [first/e1], instruction: push, metadata: {shift: 2}}
          - rename: {dataset: first, name: arm}
          - cut: {start: 0, stop: 1}
          - capacity: {episodes: 2}
          - query: {sql: SELECT count(*) AS n FROM episodes}
          - remove: {dataset: arm}
          - rollback: {version: before}
          - diff: {a: a@before, b: a}
          - log
          - status
    """
    before = ids(rollmill.open(tmp_path / "a"))
    report = cli.run_json("run", write(text))

    assert {step["status"] for step in report["steps"]} == {"done"}
    steps = {step["step"]: step for step in report["steps"]}
    assert (steps["relabel"]["relabelled"], steps["cut"]["steps_removed"]) == (1, 1)
    assert (steps["query"]["rows"], steps["remove"]["episodes"], steps["diff"]["equal"]) == ([{"n": 2}], 0, True)
    assert ids(rollmill.open(tmp_path / "a")) == before

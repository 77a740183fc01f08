"""Job files that act on findings, call functions and keep dated tags."""

import time

import numpy as np
import pytest
from support.episodes import ids

import rollmill
from rollmill.cli.commands.declaration import COMMANDS
from rollmill.errors import UsageError, UserCodeError


@pytest.fixture
def corpus(tmp_path):
    with rollmill.Writer(tmp_path / "corpus", name="arm") as writer:
        for key, value in {"good": 1.0, "bad": np.nan}.items():
            writer.add({"observation/state": np.full((5, 3), value), "action": np.ones((5, 2))}, key=key)
    return tmp_path / "corpus"


def run(corpus, *steps, **keywords):
    return rollmill.run({"corpus": corpus, "workers": 0, "steps": list(steps)}, progress=False, **keywords)


def statuses(report):
    return [step["status"] for step in report["steps"]]


def last_line(report):
    return list(COMMANDS["run"].render(report))[-1]


def cleaning(corpus, rule="non-finite", **more):
    findings = corpus.with_name("findings.json")
    return {"lint": {"rules": [rule], "output": findings, **more}}, {"delete": {"findings": str(findings)}}


def test_a_job_deletes_what_lint_finds_and_goes_on_night_after_night(corpus):
    for _ in range(2):
        report = run(corpus, *cleaning(corpus), "verify")
        assert (report["status"], statuses(report), report["advice"]) == ("done", ["done"] * 3, None)
        assert ids(rollmill.open(corpus)) == ["arm/good"]


def test_a_finding_that_no_deletion_mends_remains_a_fault(corpus):
    with rollmill.Writer(corpus, name="blind") as writer:
        for _ in range(2):
            writer.add({"observation/state": np.full((5, 3), np.nan), "action": np.ones((5, 2))})
    report = run(corpus, *cleaning(corpus), "verify")
    assert statuses(report) == ["fault", "done", "done"]
    assert last_line(report).startswith("Step 1 (lint) has findings that remain.")


def test_findings_that_nothing_acts_on_stop_the_job_unless_it_says_otherwise(corpus):
    lint, delete = cleaning(corpus)
    assert statuses(run(corpus, lint, "info", delete)) == ["fault", "not run", "not run"]
    assert statuses(run(corpus, *cleaning(corpus, on_fault="stop"))) == ["fault", "not run"]
    report = run(corpus, cleaning(corpus, on_fault="continue")[0], "info")
    assert (report["status"], statuses(report)) == ("fault", ["fault", "done"])
    assert statuses(run(corpus, lint, {"delete": delete["delete"] | {"dry_run": True}}, "gc"))[2] == "not run"
    assert len(rollmill.open(corpus)) == 2


def test_a_dry_run_shows_what_lint_would_have_deleted(corpus):
    report = run(corpus, *cleaning(corpus), dry_run=True)
    assert (report["status"], report["steps"][1]["deleted"]) == ("done", 1)
    assert len(rollmill.open(corpus)) == 2
    assert not corpus.with_name("findings.json").exists()


def test_a_function_gets_the_corpus_and_what_else_it_names(corpus):
    def count(url, extra, steps):
        return {"episodes": len(rollmill.open(url)) + extra, "after": steps[0]["step"]}

    report = run(corpus, "info", {"call": {"function": count, "kwargs": {"extra": 1}}})
    assert report["steps"][1]["result"] == {"episodes": 3, "after": "info"}


def test_a_function_that_returns_false_or_raises_ends_the_job(corpus):
    report = run(corpus, {"call": lambda: np.int64(1) > 2}, "info")
    assert statuses(report) == ["fault", "not run"]
    with pytest.raises(UserCodeError) as raised:
        run(corpus, "info", {"call": lambda: 1 / 0}, "gc")
    assert statuses(raised.value.report) == ["done", "failed", "not run"]
    assert last_line(raised.value.report).startswith("Step 2 (call) failed: ")
    assert "ZeroDivisionError: division by zero. Mend it" in last_line(raised.value.report)


async def never_awaited():
    return False


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("no_such_module:f", UserCodeError),
        (lambda a, b: 0, UsageError),
        (lambda: (yield False), UsageError),
        (never_awaited, UsageError),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_first_step(corpus, function, error):
    with pytest.raises(error):
        run(corpus, {"delete": {"where": "true"}}, {"call": function})
    assert len(rollmill.open(corpus)) == 2


def test_a_dry_run_calls_only_a_function_that_knows_of_it(corpus):
    report = run(corpus, {"call": lambda: 1 / 0}, {"call": lambda dry_run: dry_run}, dry_run=True)
    assert (statuses(report), report["steps"][1]["result"]) == (["not run", "done"], True)


def test_the_last_line_names_the_step_that_the_time_limit_cut_off(corpus):
    report = run(corpus, {"call": lambda: time.sleep(0.25)}, "gc", time_limit=0.2)
    assert last_line(report).startswith("Step 2 (gc) was not reached within the time limit.")


@pytest.mark.slow
def test_only_the_last_dated_tags_are_kept_and_a_second_run_moves_todays(corpus, monkeypatch):
    others = {"paper", "night.2020-01-01-final", "nightx2020-01-01"}
    for name in others:
        rollmill.tag(corpus, name)
    for day in (1, 2, 3, 3):
        monkeypatch.setattr(time, "localtime", lambda *_, day=day: time.struct_time((2026, 3, day, 2, 0, 0, 0, 1, 0)))
        rollmill.relabel(corpus, "true", instruction=str(rollmill.info(corpus)["version"]))
        [tagged] = run(corpus, {"tag": {"name": "night.{date}", "keep": 2}})["steps"]
    tags = rollmill.log(corpus)["tags"]
    assert tags.keys() == others | {"night.2026-03-02", "night.2026-03-03"}
    assert tags["night.2026-03-03"] == tagged["version"] - 1


@pytest.mark.parametrize("options", [{"name": "v1", "keep": 2}, {"name": "v{date}", "keep": 0}, {"name": "v{day}"}])
def test_keeping_needs_a_dated_name_and_at_least_one_tag(corpus, options):
    with pytest.raises(UsageError):
        rollmill.tag(corpus, **options)

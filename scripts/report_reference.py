"""Print docs/reports.md from the reports' declarations: `python scripts/report_reference.py > docs/reports.md`."""

import inspect
from collections import defaultdict
from types import NoneType, UnionType
from typing import Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints, is_typeddict

from rollmill.operators.records import Figures
from rollmill.pipelines.jobs import JOBS, report_type_of
from rollmill.pipelines.reports.shared import JobReport, RuntimeReport, Status

INTRODUCTION = """\
# Reports

`scripts/report_reference.py` writes this page from the declarations in `pipelines/reports/`.

Every job returns a report, which is a plain dict, and its command prints the same as JSON with `--json`. A field marked
with ? may be absent. In a dry run, the fields tell what would happen. Later releases may add fields.

Every report has a `status`. Where several apply, it is the lowest in this table.

| `status` | exit status | meaning |
|---|---|---|
| `done` | 0 | Everything was done. |
| `stopped` | 0 | A time limit was reached. The next run does the rest. |
| `partial` | 3 | Some input was set aside. |
| `fault` | 1 | The job found a problem, or could not deliver. |
| `interrupted` | 1 | Ctrl-C or SIGTERM. What was finished is committed. |
| `failed` | 1, or 2 for a wrong option | An error. What was finished is committed. |

In Python the last two are raised, and `error.report` is the report, if the job had begun its work. With `--json` the
object also has `error`: its `code` and `message`, and a `file` and `reason` that are null unless one file is to blame.
A job that had not begun prints only `status` and `error`.

## Jobs with workers

These fields are in the report of each job that says so below.
"""
NAMES = {int: "int", float: "number", str: "text", bool: "bool", NoneType: "null", Any: "anything"}


def type_text(hint, records):
    """A type in words. The records that it names are added to `records`."""
    origin, members = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        records.append(hint)
        return f"[{hint.__name__}](#{hint.__name__.lower()})"
    if hint == Status:
        return "a status"
    if hint == Figures:
        return "numbers"
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in members)
    if origin in (Union, UnionType):
        return " or ".join(type_text(member, records) for member in members)
    if origin in (list, dict):
        return f"{origin.__name__} of {type_text(members[-1], records)}"
    return NAMES[hint]


def fields_of(record):
    """Each field's type and meaning, by name."""
    fields = {}
    for name, hint in get_type_hints(record, include_extras=True).items():
        if get_origin(hint) is NotRequired:
            fields[name] = get_args(get_args(hint)[0])
        else:
            fields[name] = get_args(hint)
    return fields


def table(record, records, told=()):
    """The fields of a record, except those that are `told` already."""
    yield from ("| field | type | meaning |", "|---|---|---|")
    for name, (hint, meaning) in fields_of(record).items():
        if (name, (hint, meaning)) not in told:
            mark = "?" if name in record.__optional_keys__ else ""
            yield f"| `{name}`{mark} | {type_text(hint, records)} | {meaning} |"


def lines():
    jobs = defaultdict(list)
    for job in JOBS:
        jobs[report_type_of(job)].append(job)
    shared = fields_of(RuntimeReport).items()
    yield INTRODUCTION
    yield from table(RuntimeReport, [], fields_of(JobReport).items())
    described = set()
    for report, names in jobs.items():
        yield f"\n## {', '.join(names)}\n"
        notes = [inspect.cleandoc(report.__doc__ or "")]
        if shared <= fields_of(report).items():
            notes.append("It has the fields of [jobs with workers](#jobs-with-workers).")
        if any(notes):
            yield " ".join(notes).strip() + "\n"
        records = []
        yield from table(report, records, shared)
        while records:
            record = records.pop(0)
            if record not in described:
                described.add(record)
                yield f"\n### {record.__name__}\n\n{inspect.cleandoc(record.__doc__)}\n"
                yield from table(record, records)


if __name__ == "__main__":
    print(*lines(), sep="\n")

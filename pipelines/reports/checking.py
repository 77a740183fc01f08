"""The reports of the jobs that check a corpus."""

from typing import Annotated, Literal, TypedDict

from .shared import CorpusPlace, JobReport, RuntimeReport, VersionRead


class FileProblem(TypedDict):
    """Something that `verify` found wrong."""

    file: Annotated[str, "The file in the corpus, or the source."]
    message: Annotated[str, "What is wrong."]
    shard: Annotated[str | None, "The shard's id, if the file is part of one."]
    episodes: Annotated[int, "The stored episodes that it affects."]


class Repaired(TypedDict):
    """What `repair` gave up."""

    lost: Annotated[int, "Episodes of damaged shards, which the job that made them can restore."]
    lost_columns: Annotated[int, "Episodes that stay, but lost added columns, which `annotate` can restore."]
    pairs_dropped: Annotated[int, "Preference pairs that named them."]
    version: Annotated[int, "The version without them."]


class ComparedCounts(TypedDict):
    compared: Annotated[int, "Episodes that were compared with their source."]
    differing: Annotated[int, "Episodes that differ from it, or are gone from it."]
    edited: Annotated[int, "Episodes that were edited since, and so not compared."]
    left_out: Annotated[int, "Episodes that were filtered or deleted."]
    not_converted: Annotated[int, "Episodes that only the source has."]
    remaining: Annotated[int, "Episodes that the time limit left unchecked."]


class ComparedDataset(ComparedCounts):
    """One dataset beside its source."""

    name: Annotated[str, "The dataset."]
    source: Annotated[str | None, "Where it was converted from."]
    edited_keys: Annotated[list[str], "The first 100 of `edited`."]
    lowest_psnr: Annotated[dict[str, float], "By lossy column, the PSNR of its worst frame in dB."]


class ComparedSources(ComparedCounts):
    """The comparison with the sources. The counts are the sums of those of the datasets."""

    min_psnr: Annotated[float, "The least that a lossy frame was allowed, in dB."]
    datasets: Annotated[list[ComparedDataset], "Those that were converted from a source."]
    without_source: Annotated[list[str], "The names of the others."]


class CheckedSince(TypedDict):
    """What `since` left out."""

    version: Annotated[int | None, "What came after this version was checked. Null if that was everything."]
    sampled: Annotated[int, "Older shards that were checked too."]
    skipped: Annotated[int, "Older shards that wait for a later sample."]


class VerifyExtras(TypedDict, total=False):
    since: Annotated[CheckedSince, "Only with `since`."]
    repaired: Annotated[Repaired | None, "Only with `repair`. Null if no shard was damaged."]
    sources: Annotated[ComparedSources | None, "Only with `against_sources`. Null if the corpus itself has a problem."]


class VerifyReport(VerifyExtras, RuntimeReport):
    ok: Annotated[bool, "Whether the status is `done`."]
    version: VersionRead
    shards: Annotated[int, "Shards that were checked."]
    episodes: Annotated[int, "Their episodes."]
    bytes: Annotated[int, "Their size."]
    outdated: Annotated[dict[str, int], "By dataset, the episodes that an overwrite has yet to replace."]
    problems: Annotated[list[FileProblem], "In the order of their files."]


class LintFinding(TypedDict):
    """Something that would harm training."""

    rule: Annotated[str, "The rule that found it."]
    message: Annotated[str, "What is wrong."]
    dataset: Annotated[str, "The dataset."]
    episode: Annotated[str | None, "The episode's id. Null if the whole dataset is meant."]
    column: Annotated[str | None, "The column, if one is meant."]
    steps: Annotated[list[list[int]], "The first 20 ranges of steps, each from a start to before a stop."]
    original: Annotated[str | None, "Of a duplicate, the id of the episode that it copies."]


class LintReport(RuntimeReport):
    corpus: CorpusPlace
    version: VersionRead
    episodes: Annotated[int, "Episodes that were scanned."]
    remaining: Annotated[int, "Episodes that the time limit left."]
    flagged: Annotated[int, "Episodes that a finding names."]
    counts: Annotated[dict[str, int], "The number of findings, by rule."]
    findings: Annotated[list[LintFinding], "Those about whole datasets, and then episode by episode."]


class ReplayDifference(TypedDict):
    """Where an episode first departs from its recording."""

    id: Annotated[str, "The episode."]
    seed: Annotated[int | None, "Its seed, if it has one."]
    step: Annotated[int | None, "Counted from 0. Null for the reset."]
    column: Annotated[str | None, "The column that differs, if it is one."]
    reason: Annotated[str, "How it differs."]


class ReplayReport(JobReport):
    corpus: CorpusPlace
    version: VersionRead
    episodes: Annotated[int, "Episodes that were chosen. It is the sum of the next three."]
    identical: Annotated[int, "Episodes that came out as recorded."]
    different: Annotated[int, "Episodes that did not."]
    skipped: Annotated[int, "Episodes that cannot be replayed."]
    steps: Annotated[int, "The steps of the identical episodes."]
    skipped_because: Annotated[dict[str, int], "The skipped episodes, counted by reason."]
    differences: Annotated[list[ReplayDifference], "The first 100 of `different`."]


class EpisodeDifferences(TypedDict):
    """How an episode differs between two corpora."""

    id: Annotated[str, "The episode."]
    differences: Annotated[list[str], "Each difference, in words."]


class DiffReport(RuntimeReport):
    equal: Annotated[bool, "Whether nothing differs."]
    same: Annotated[int, "Episodes that are equal in both."]
    changed: Annotated[int, "Episodes that are in both, and differ."]
    only_in_a: Annotated[int, "Episodes that only the first has."]
    only_in_b: Annotated[int, "Episodes that only the second has."]
    same_order: Annotated[bool, "Whether the shared episodes are in the same order."]
    same_pairs: Annotated[bool, "Whether the preference pairs are equal."]
    differences: Annotated[list[EpisodeDifferences], "The first 100 each of `changed`, `only_in_a` and `only_in_b`."]


class MachineCheck(TypedDict):
    """One thing that `doctor` tried on one machine."""

    check: Annotated[str, "Its name, such as `versions` or `latency`."]
    outcome: Annotated[Literal["ok", "warning", "fault"], "Jobs work despite a warning, but not despite a fault."]
    message: Annotated[str, "What was found, and what to mend."]
    value: Annotated[float | None, "What was measured: seconds, bytes, or bytes a second."]


class MachineReport(TypedDict):
    """One machine that `doctor` checked."""

    name: Annotated[str, "The host's name, and a node's address."]
    role: Annotated[Literal["driver", "node"], "Whether it is this process or a node of the cluster."]
    checks: Annotated[list[MachineCheck], "What was tried there."]


class DoctorReport(JobReport):
    faults: Annotated[int, "Checks that found a fault."]
    machines: Annotated[list[MachineReport], "The driver, and then each node."]

"""Labels that differ from episode to episode, applied to many rows at once."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...model.json_values import to_json
from ...model.rows import groups
from ..commits.draft import Draft
from ..index.provenance import as_edited
from ..index.schemas import EPISODES, with_values
from .edits import MAX_RELABELLED_METADATA_BYTES, merged_within_limit


@dataclass(frozen=True)
class EpisodeLabels:
    """A value for each of some episodes. Null leaves an episode's own as it is."""

    labels: Mapping[str, pa.Array]  # By index column.
    metadata: Mapping[str, pa.Array]  # By key, as JSON.

    def take(self, places: pa.Array) -> EpisodeLabels:
        return EpisodeLabels(
            {name: values.take(places) for name, values in self.labels.items()},
            {key: values.take(places) for key, values in self.metadata.items()},
        )


def relabel_each(draft: Draft, old: pa.Table, given: EpisodeLabels) -> None:
    """Give each of these rows of the draft its labels. Those that have them already are left alone."""
    new = with_values(old, **{name: pc.coalesce(values, old[name]) for name, values in given.labels.items()})
    if given.metadata:
        new = _with_metadata(new, given.metadata)
    is_changed = np.zeros(len(old), bool)
    for name in (*given.labels, "metadata"):
        differs = pc.not_equal(new[name], old[name]).fill_null(True)
        is_changed |= np.asarray(pc.and_(differs, pc.or_(new[name].is_valid(), old[name].is_valid())))
    changed = np.flatnonzero(is_changed)
    kinds = np.zeros(len(changed), np.int64)  # Rows that are given the same columns get one account of it.
    for values in (*given.labels.values(), *given.metadata.values()):
        if values.null_count:
            kinds = np.unique(2 * kinds + np.asarray(values.is_valid())[changed], return_inverse=True)[1]
    edited = []
    for _, members in groups(kinds):
        places = changed[members]
        names = [name for name, values in given.labels.items() if values[places[0]].is_valid]
        keys = [key for key, values in given.metadata.items() if values[places[0]].is_valid]
        after, before = new, old
        if len(places) < len(old):
            after, before = new.take(places), old.take(places)
        edited.append(as_edited(after, before, draft.time, labels=names, metadata=keys))
    draft.put(EPISODES, draft.table(EPISODES).concat(edited))
    draft.counts["relabelled"] += len(changed)


def _with_metadata(rows: pa.Table, given: Mapping[str, pa.Array]) -> pa.Table:
    """New keys are spliced into the JSON text. Only a row that may have one of them already is parsed."""
    stored = rows["metadata"].combine_chunks()
    additions = pa.repeat("", len(rows))
    must_parse = rows["shard_metadata"].combine_chunks().is_valid()
    for key, values in given.items():
        name = to_json(key) + ":"
        addition = pc.binary_join_element_wise("," + name, values, "").fill_null("")
        additions = pc.binary_join_element_wise(additions, addition, "")
        is_there = pc.or_(pc.match_substring(stored, name).fill_null(False), pc.equal(values, "null"))
        must_parse = pc.or_(must_parse, is_there.fill_null(False))
    opened = pc.binary_slice(stored.fill_null("{}").cast(pa.binary()), 0, -1).cast(pa.string())
    spliced = pc.replace_substring_regex(pc.binary_join_element_wise(opened, additions, "}", ""), "^{,", "{")
    is_given = pc.not_equal(additions, "")
    is_large = pc.greater(pc.binary_length(spliced), MAX_RELABELLED_METADATA_BYTES)
    must_parse = pc.and_(pc.or_(must_parse, is_large), is_given)
    texts, in_shard = pc.if_else(is_given, spliced, stored), rows["shard_metadata"].combine_chunks()
    if must_parse.true_count:
        changes = [json.loads("{" + text[1:] + "}") for text in additions.filter(must_parse).to_pylist()]
        parsed = rows.select(["key", "metadata", "shard_metadata"]).filter(must_parse).to_pylist()
        merged = EPISODES.rows([merged_within_limit(*each) for each in zip(parsed, changes, strict=True)])
        texts = pc.replace_with_mask(texts, must_parse, merged["metadata"].combine_chunks())
        places = np.arange(len(rows))
        places[np.asarray(must_parse)] = len(rows) + np.arange(len(merged))
        in_shard = pa.concat_arrays([in_shard, merged["shard_metadata"].combine_chunks()]).take(places)
    return with_values(rows, metadata=texts, shard_metadata=in_shard)

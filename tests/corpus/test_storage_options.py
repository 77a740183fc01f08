"""Storage options are declared once, and whatever writes episodes takes them."""

import dataclasses
import inspect

import numpy as np
import pytest

import rollmill
from rollmill.errors import UsageError
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.index import history
from rollmill.operators.corpus.shards.layout import PARSERS, Layout
from rollmill.operators.options import declared
from rollmill.operators.options.layout import ChunkOptions, LayoutOptions, ShardOptions
from rollmill.operators.transforms import Transforms

EPISODE = {"action": np.zeros((3, 2))}


def names(group):
    return {option.name for option in declared(group)}


@pytest.mark.parametrize(
    ("group", "takers"),
    [
        (ShardOptions, ["collect", "convert", "optimize", "Writer", "Recorder", "VectorRecorder"]),
        (ChunkOptions, ["optimize", "export", "rechunk"]),
    ],
)
def test_signatures_show_every_option_of_a_group(group, takers):
    for taker in takers:
        assert names(group) <= inspect.signature(getattr(rollmill, taker)).parameters.keys(), taker


def test_every_storage_option_is_a_field_of_the_layout_with_a_parser():
    assert names(LayoutOptions) <= PARSERS.keys() <= {field.name for field in dataclasses.fields(Layout)}


def test_an_unknown_keyword_is_refused_before_a_corpus_is_made(tmp_path):
    with pytest.raises(TypeError, match="shard_sise"):
        rollmill.Writer(tmp_path / "corpus", shard_sise="1MB")  # type: ignore[call-arg]
    assert not (tmp_path / "corpus").exists()


def test_a_corpus_that_remembers_an_option_of_a_later_version_can_be_written(tmp_path):
    with rollmill.Writer(tmp_path) as writer:
        writer.add(EPISODE)
    chain = Chain(history.store_for_writing(tmp_path, None))
    chain.commit("optimize", lambda draft: draft.set(layout={"row_group_size": 7, "of_the_future": 1}))
    with rollmill.Writer(tmp_path) as writer:
        writer.add(EPISODE)
    assert len(rollmill.open(tmp_path)) == 2
    assert rollmill.optimize(tmp_path, dry_run=True, workers=0)["layout"] == {"row_group_size": 7}


def test_a_transform_of_a_later_version_is_not_passed_over():
    with pytest.raises(UsageError, match="'blur' is unknown"):
        Transforms.from_settings({"blur": ["*=3"]}, [])

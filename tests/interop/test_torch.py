"""Datasets and streams in PyTorch's own DataLoader."""

import pytest
import torch
from numpy.testing import assert_array_equal
from support.episodes import write_corpus
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import rollmill

STARTS = pytest.mark.parametrize("method", ["fork", "spawn"])
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


@pytest.fixture
def corpus(any_url):
    return write_corpus(any_url, steps=12, picture=32, images="video")


def assert_same(batches, expected):
    for name, values in expected.items():
        assert_array_equal(torch.cat([batch[name] for batch in batches]).numpy(), values, strict=True)


def firsts(batches):
    """What tells each window from all others."""
    return [batch["observation/state"][:, 0, 0].tolist() for batch in batches]


@STARTS
def test_map_style_datasets_load_in_workers(corpus, method):
    windows = corpus.windows(4, 1, 2, first={"observation": 2}, channels_first=True, normalizer=corpus.normalizer())
    for dataset in (windows, corpus.transitions()):
        expected = dataset[...]

        assert_same(list(DataLoader(dataset, 8, num_workers=2, multiprocessing_context=method)), expected)


def test_a_loader_fetches_whole_batches(url, monkeypatch):
    windows = write_corpus(url, picture=16).windows(2)
    expected = windows[...]
    sampler = BatchSampler(SequentialSampler(windows), 5, drop_last=False)
    assert_same(list(DataLoader(windows, sampler=sampler, batch_size=None)), expected)

    monkeypatch.setattr(type(windows), "__getitem__", None)

    assert_same(list(DataLoader(windows, 5)), expected)


@STARTS
def test_workers_share_a_stream_and_resume_it(corpus, method):
    windows = corpus.windows(2)

    def loaded(**options):
        stream = windows.stream(5, seed=1, buffer="2kB", **options)
        loader = DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context=method)
        batches = firsts(loader)
        assert len(batches) == len(loader)
        return batches

    whole = loaded()

    assert sorted(first for batch in whole for first in batch) == firsts([windows[...]])[0]
    assert loaded(start=3) == whole[3:]


def test_persistent_workers_follow_the_epochs(url):
    windows = write_corpus(url, steps=20).windows(2)
    orders = []
    for persistent in (False, True):
        stream = windows.stream(5, start=2)
        loader = DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=persistent)
        orders.append([stream.set_epoch(epoch) or firsts(loader) for epoch in range(3)])

    assert orders[0] == orders[1]
    assert orders[0][1] != orders[0][2]


def test_ranks_come_from_torch_distributed(url, tmp_path):
    expected = firsts([write_corpus(url).windows(2)[...]])[0]

    def rank_main(rank):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=rank, world_size=2)
        torch.save(firsts(rollmill.open(url).windows(2).stream(3)), tmp_path / f"{rank}.pt")
        torch.distributed.barrier()  # The other rank may still be connecting.
        torch.distributed.destroy_process_group()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")

    assert (
        sorted(first for rank in (0, 1) for batch in torch.load(tmp_path / f"{rank}.pt") for first in batch) == expected
    )


def test_text_gaps_and_fields_pass_through_the_default_collation(url):
    with rollmill.Writer(url) as writer:
        columns = {"observation": [0, 1, 2], "action": ["up", "down"], "info/gap": [None, 3]}
        writer.add(columns, instruction="lift", metadata={"take": 7})
        writer.add(columns)
    corpus, fields = rollmill.open(url), ["instruction", "metadata", "metadata/take"]

    (windows,) = DataLoader(corpus.windows(2, fields=fields), batch_size=2)
    (transitions,) = DataLoader(corpus.transitions("*"), batch_size=4)

    assert (windows["instruction"], windows["metadata/take"].tolist()) == (["lift", ""], [7, 0])
    assert list(map(list, windows["action"])) == [["up", "up"], ["down", "down"]]
    assert windows["present/info/gap"].tolist() == [[False, True]] * 2
    assert list(transitions["action"]) == ["up", "down"] * 2
    assert transitions["info/gap"][transitions["present/info/gap"]].tolist() == [3, 3]

"""What a distant store costs is the number of requests in a row."""

import threading

import pytest
from support.episodes import write_corpus

import rollmill
from rollmill.operators.corpus.shards import steps


@pytest.mark.slow
@pytest.mark.parametrize(("has_large_steps", "rounds"), [(False, [1, 1, 3, 2, 2]), (True, [1, 1, 3, 3, 2])])
def test_a_first_batch_is_five_round_trips_away(bucket, proxy, monkeypatch, has_large_steps, rounds):
    """The store answers a round's requests only once all of them have come, so none can have waited for another."""
    write_corpus(f"{bucket}/corpus", picture=96)
    if has_large_steps:
        monkeypatch.setattr(steps, "_READ_WHOLE_BYTES", 0)
    barriers = [threading.Barrier(size, timeout=20) for size in rounds]
    turns = iter([barrier for barrier in barriers for _ in range(barrier.parties)])
    proxy.requests.clear()

    def wait_for_the_round(request):
        try:
            next(turns).wait()
        except (StopIteration, threading.BrokenBarrierError):
            return 400, "OutOfTurn"

    proxy.fault = wait_for_the_round
    batch = next(iter(rollmill.open(f"{bucket}/corpus").windows(2, columns=["observation/image", "action"]).stream(4)))

    assert batch["observation/image"].shape == (4, 2, 96, 96, 3)
    assert len(proxy.requests) == sum(rounds)

"""How work is cut into pieces. Exports' files and the last digits of statistics depend on where the cuts fall."""

import numpy as np
import pytest

from rollmill.operators.pieces import cut


@pytest.mark.parametrize(
    ("costs", "options", "lengths"),
    [
        ([], {}, []),
        ([0, 0, 0], {}, [3]),
        ([5, 5, 5, 5, 5], {}, [2, 2, 1]),
        ([4, 4, 4, 4, 4, 4], {}, [3, 2, 1]),
        ([4, 4, 4, 4, 4, 4], {"early": True}, [2, 2, 2]),
        ([35, 1, 1, 90, 1], {}, [1, 3, 1]),
        ([10, 10, 10, 10], {"follows": [True, False, True, False]}, [1, 2, 1]),
    ],
)
def test_a_piece_ends_where_the_total_passes_a_multiple_of_the_target(costs, options, lengths):
    assert [len(run) for run in cut(costs, 10, **options)] == lengths


def test_every_item_is_in_one_piece_and_followers_never_begin_one():
    random = np.random.default_rng(0)
    for _ in range(200):
        count = random.integers(1, 40)
        follows = random.random(count) < 0.3
        runs = cut(random.integers(0, 30, count), random.uniform(1, 100), follows=follows)
        assert [item for run in runs for item in run] == list(range(count))
        assert not any(follows[run.start] for run in runs[1:])

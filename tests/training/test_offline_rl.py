"""Transitions over several steps, against loops over plain arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import rollmill
from rollmill.errors import UsageError
from rollmill.operators.training.gathering import gatherer

# Steps, whether the final observation is there, and whether it terminated.
KINDS = [(7, True, True), (1, True, False), (5, False, True), (1, False, False), (9, False, False), (40, True, False)]


def episode(number, steps, has_final, terminates):
    observed = 100.0 * number + np.arange(steps + has_final)
    return {
        "observation/at": observed,
        "observation/goal": np.full(len(observed), -1.0),
        "action": 100 * number + np.arange(steps),
        "reward": np.random.default_rng(number).normal(size=steps).astype("float32"),
        "terminated": (np.arange(steps) == steps - 1) & terminates,
        "info/cost": np.arange(-has_final, steps),  # Step t returned t, and `reset` −1.
    }


EPISODES = [episode(number, *kind) for number, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    url = tmp_path_factory.mktemp("offline")
    with rollmill.Writer(url, row_group_size=11) as writer:
        for number, each in enumerate(EPISODES):
            writer.add(each)
            if number == 2:
                writer.flush()
    return rollmill.open(url)


def by_loops(n, gamma, last_step):
    for each, (steps, has_final, terminates) in zip(EPISODES, KINDS, strict=True):
        end = steps - (not (has_final or last_step == "keep" or (last_step == "terminal" and terminates)))
        observed, rewards = each["observation/at"], each["reward"].astype(float)
        for t in range(end):
            k = min(n, end - t)
            yield {
                "action": each["action"][t],
                "observation/at": observed[t],
                "next_observation/at": observed[min(t + k, len(observed) - 1)],
                "has_next": t + k < len(observed),
                "reward": sum(gamma**i * rewards[t + i] for i in range(k)),
                "discount": gamma**k,
                "terminated": each["terminated"][t + k - 1],
                "return_to_go": sum(gamma**i * reward for i, reward in enumerate(rewards[t:])),
                "next_info/cost": t + k - 1,
            }


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 50),
    st.sampled_from([0, 0.5, 0.99, 1]),
    st.sampled_from(["terminal", "keep", "drop"]),
    st.sampled_from([0, 2**20]),
)
def test_n_step_values_equal_plain_loops_in_batches_and_streams(mixed, n, gamma, last_step, kept_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gatherer, "DECODED_BYTES", kept_bytes)
        transitions = mixed.transitions("*", n_step=n, gamma=gamma, returns_to_go=True, last_step=last_step)
        whole, batches = transitions[...], list(transitions.stream(7, buffer=1000))

    expected = list(by_loops(n, gamma, last_step))
    order = np.argsort(np.concatenate([batch["action"] for batch in batches]))
    for key in expected[0]:
        assert_allclose(whole[key], [sample[key] for sample in expected], rtol=1e-5, atol=1e-6, err_msg=key)
        assert_allclose(np.concatenate([batch[key] for batch in batches])[order], whole[key], rtol=1e-6, err_msg=key)
    assert whole["reward"].dtype == whole["discount"].dtype == whole["return_to_go"].dtype == np.float32


def test_future_goals_are_drawn_evenly_from_the_rest_of_the_episode(mixed):
    transitions = mixed.transitions(hindsight=rollmill.Hindsight({"goal": "observation/at"}))

    batch = transitions[[3] * 2000]

    assert_array_equal(batch["goal"], batch["observation/at"] + batch["goal_steps"])
    assert_allclose(np.bincount(batch["goal_steps"]), [0, 500, 500, 500, 500], atol=150)


def test_a_share_of_goals_is_replaced_with_rewards_to_match(mixed):
    hindsight = rollmill.Hindsight({"observation/goal": "observation/at"}, "final", 0.5, np.equal)
    recorded = mixed[5:].transitions(n_step=2, gamma=0.5)[...]

    batch = next(iter(mixed[5:].transitions(n_step=2, gamma=0.5, hindsight=hindsight).stream(40, shuffle=False)))

    is_new = batch["goal_steps"] > 0
    assert 10 < is_new.sum() < 30
    for key in ("observation/goal", "next_observation/goal"):
        assert_array_equal(batch[key], np.where(is_new, 540, -1))
    assert_array_equal(batch["reward"], np.where(is_new, [0] * 38 + [0.5, 1], recorded["reward"]))


def test_a_resumed_stream_draws_the_same_goals(mixed):
    transitions = mixed.transitions(hindsight=rollmill.Hindsight({"goal": "observation/at"}))

    assert_equal(list(transitions.stream(8, buffer=800, start=3)), list(transitions.stream(8, buffer=800))[3:])


def test_actions_that_are_text_are_given(write):
    corpus = write([{"observation": np.zeros(3), "action": ["left", "pick up"]}])

    assert (
        corpus.transitions()[...]["action"].tolist() == corpus.windows(2)[0]["action"].tolist() == ["left", "pick up"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 0}, "n_step"),
        ({"gamma": 1.5}, "gamma from 0 to 1"),
        ({"columns": "observation", "returns_to_go": True}, "need a reward"),
        ({"hindsight": "future"}, "rollmill.Hindsight"),
        ({"hindsight": rollmill.Hindsight({"goal": "action"})}, "from an observation column"),
        ({"hindsight": rollmill.Hindsight({"goal": "observation/at"}, share=0.5)}, "no such column"),
    ],
)
def test_wrong_options_are_refused_at_once(mixed, options, message):
    with pytest.raises(UsageError, match=message):
        mixed.transitions(**options)

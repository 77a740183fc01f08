"""The data card."""

import pytest
import yaml
from support.episodes import write_corpus

import rollmill
from rollmill.errors import ConflictError


def test_a_card_has_the_sources_counts_columns_edits_and_snapshot(url, tmp_path):
    write_corpus(url, [0, 1, 2], name="a|<b>")
    write_corpus(url, [3], name="other", picture=16)
    rollmill.delete(url, where="seed = 0")
    rollmill.relabel(url, where="seed = 1", instruction="wave")
    corpus = rollmill.open(url)

    report = rollmill.card(url, where="dataset != 'other'", licence="mit", output=tmp_path / "card.md")

    text, steps = (tmp_path / "card.md").read_text(), corpus[0].num_steps + corpus[1].num_steps
    assert (text, report["episodes"], report["licences"]) == (report["markdown"], 2, {"a|<b>": None})
    assert yaml.safe_load(text.split("---\n")[1])["license"] == "mit"
    assert rf"| a\|\<b\> | recorded |  | not stated | 2 | {steps} |" in text
    assert "| deleted | episodes: 1 |" in text
    assert "| instruction changed | episodes: 1 |" in text
    assert f"\n| {corpus.version} | " in text
    assert "\n| action | float32 |" in text
    assert "observation/image" not in text
    assert "observation/image" in rollmill.card(url)["markdown"]
    with pytest.raises(ConflictError, match="--overwrite"):
        rollmill.card(url, output=tmp_path / "card.md")


@pytest.mark.slow
def test_a_card_tells_of_trims_and_splits_and_of_no_edit_that_was_not_made(url):
    rollmill.collect("Pendulum-v1", url, 3, name="swing", max_steps=4, workers=0, progress=False)
    assert "## Edits\n\nNone." in rollmill.card(url)["markdown"]
    with rollmill.edit(url) as edit:
        edit.trim("swing/0", 1, 3)
        edit.split("swing/1", [(0, 2), (2, 4)])

    text = rollmill.card(url)["markdown"]
    assert "| shortened | episodes: 3 |\n| swing | split or cut out | episodes: 1 |" in text
    assert "deleted" not in text

"""Converting in this process, curating the result, and reading both back."""

import rollmill


def convert(source, url, **options):
    report = rollmill.convert(source, url, workers=0, **options)
    parts = ("converted", "already_there", "filtered", "failed", "remaining")
    assert report["found"] == sum(report[name] for name in parts)
    return report


def actions(url):
    return {episode.key: episode["action"][0, 0] for episode in rollmill.open(url)}


def votes(url):
    return rollmill.open(url).pairs.table["votes"].to_pylist()


def curate(url):
    """In dataset `d`, delete demo 0, relabel demo 1, and vote on demos 2 and 3. Returns `curation`."""
    with rollmill.edit(url) as edit:
        edit.delete("d/demo_0")
        edit.relabel("d/demo_1", instruction="by hand", success=True, metadata={"grade": 5})
        edit.add_pair("d/demo_2", "d/demo_3", votes=(5, 1))
    return curation(url)


def curation(url):
    corpus = rollmill.open(url).select("dataset = 'd'")
    labels = [(episode.key, episode.instruction, episode.success, episode.metadata) for episode in corpus]
    return labels, corpus.pairs.table.select(["id", "episode", "episode_2", "votes", "votes_2"]).to_pylist()

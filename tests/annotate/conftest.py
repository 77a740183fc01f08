import pytest
from support.annotating import QUIET, doubled
from support.episodes import write_corpus

import rollmill


@pytest.fixture
def url(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def annotated(url):
    """Four episodes with pictures, each with the added columns `value` and `extra/pair`."""
    write_corpus(url, picture=16)
    rollmill.annotate(url, doubled, name="value", **QUIET)
    return url

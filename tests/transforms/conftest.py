import pytest

import rollmill


@pytest.fixture
def converted(tmp_path):
    """Converts episodes given as columns. Returns the new corpus and the dataset's receipt."""
    numbers = iter(range(100))

    def convert(*episodes, source_images=None, source_metadata=None, **options):
        source, url = (tmp_path / f"{name}{next(numbers)}" for name in ("source", "corpus"))
        with rollmill.Writer(source, name="demo", images=source_images, metadata=source_metadata) as writer:
            for number, episode in enumerate(episodes):
                writer.add(episode, key=f"e{number}")
        report = rollmill.convert(source, url, **{"workers": 0} | options)
        return rollmill.open(url), report["datasets"][0] | {"corpus": url}

    return convert

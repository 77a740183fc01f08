import pytest
from support.envs import FOLDER


@pytest.fixture(autouse=True)
def beside_the_test_environments(monkeypatch):
    monkeypatch.chdir(FOLDER)

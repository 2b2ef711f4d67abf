import pytest

from tests.promises.jobs import write_corpora


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    return write_corpora(tmp_path_factory.mktemp("corpora"))

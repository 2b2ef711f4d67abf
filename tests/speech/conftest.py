import shutil

import pytest

from batchwell.synthetic.timit import write_timit


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A synthetic corpus that no test may change: 4 + 1 + 1 speakers with 4 sentences each, beside SA1 and SA2."""
    sizes = {"train_speakers": 4, "val_speakers": 1, "test_speakers": 1, "sentences": 4, "seconds": 0.8}
    return write_timit(tmp_path_factory.mktemp("timit"), **sizes)


@pytest.fixture
def own_corpus(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "copy")

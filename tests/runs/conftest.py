import pytest

from batchwell.scores.published import BENCHMARKS
from tests.images.files import publish_mnist, write_mnist


@pytest.fixture(autouse=True)
def mnist(tmp_path):
    return write_mnist(tmp_path / "data")


@pytest.fixture
def published(mnist, tmp_path, monkeypatch):
    """Makes the tiny MNIST, with four validation images, the benchmark."""
    publish_mnist(tmp_path / "data", monkeypatch)
    monkeypatch.setitem(BENCHMARKS["MNIST"].settings["val"], "val_size", 4)

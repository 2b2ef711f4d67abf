"""Cut and altered files give a right result or a clear error, in memory that their size justifies."""

import gzip
import tracemalloc

import numpy as np
import pytest

from batchwell.datamodules.images.amat import read_amat
from batchwell.datamodules.images.idx import read_idx
from tests.support.image_files import amat_bytes, idx_bytes

IMAGES = np.random.default_rng(0).integers(0, 2, (3, 28, 28), np.uint8)


def plain_idx(content):
    return np.frombuffer(content, np.uint8, offset=16)


def plain_amat(content):
    return np.array(content.decode().split(), float)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("read", "spell", "read_plainly"),
    [(lambda path: read_idx(path, 3), idx_bytes, plain_idx), (read_amat, amat_bytes, plain_amat)],
    ids=["idx", "amat"],
)
def test_damage_is_refused_or_read_as_it_stands(tmp_path, read, spell, read_plainly, suffix):
    rng, path, num_refused = np.random.default_rng(0), tmp_path / f"file{suffix}", 0
    whole = gzip.compress(spell(IMAGES), mtime=0) if suffix else spell(IMAGES)
    path.write_bytes(whole)
    assert np.array_equal(read(path)[0], IMAGES)
    tracemalloc.start()
    for trial in range(150):
        content = bytearray(whole)
        place = rng.integers(20 if trial % 2 else len(content))
        if trial % 3:
            content[place] = rng.integers(256)
        else:
            del content[place:]
        path.write_bytes(content)
        try:
            values = read(path)[0]
        except ValueError as error:
            assert path.name in str(error)  # noqa: PT017
            num_refused += 1
        else:
            # A packed file has a checksum, so only its header's spare fields can change unnoticed.
            assert np.array_equal(values.ravel(), IMAGES.ravel() if suffix else read_plainly(content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert num_refused > 75
    assert peak < 10 * 2**20

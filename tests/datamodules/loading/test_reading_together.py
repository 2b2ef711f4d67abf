import numpy as np
import pytest
import torch

from batchwell.datamodules import BinarizedArrayDataModule, YouTube8MDataModule
from batchwell.synthetic import write_youtube8m
from tests.support.helpers import ready

IMAGES = np.random.default_rng(0).integers(0, 256, (43, 4, 4), np.uint8)


def videos(folder):
    if not folder.exists():
        write_youtube8m(folder, level="video", train_videos=43, val_videos=1, test_videos=1, videos_per_shard=10)
    return YouTube8MDataModule(folder, batch_size=5)


def images(folder):
    return BinarizedArrayDataModule(IMAGES, batch_size=5)


def images_mixed_within_their_batch(folder):
    return BinarizedArrayDataModule(
        IMAGES, batch_size=5, transforms=[lambda batch: {**batch, "image": batch["image"].flip(0)}]
    )


@pytest.mark.parametrize(("examples_a_read", "num_reads"), [(7, 9), (16, 3), (1024, 1)])
@pytest.mark.parametrize("make", [videos, images, images_mixed_within_their_batch])
def test_batches_that_are_read_together_equal_those_read_alone(tmp_path, make, examples_a_read, num_reads):
    def epoch(read_together):
        datamodule, reads = ready(make(tmp_path / "data")), []
        dataset, read = datamodule.train_dataset, datamodule.train_dataset.read
        dataset.read_together, dataset.read = read_together, lambda indices: reads.append(indices) or read(indices)
        return list(datamodule.train_dataloader()), len(reads)

    (expected, alone), (found, together) = epoch(0), epoch(examples_a_read)
    assert (alone, together) == (9, num_reads)
    assert [batch.pop("id", None) for batch in found] == [batch.pop("id", None) for batch in expected]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

import pytest
import torch

from batchwell.synthetic import write_youtube8m
from tests.video.shards import opened


@pytest.mark.parametrize("examples_a_read", [7, 16, 1024])
def test_batches_that_are_read_together_equal_those_read_alone(tmp_path, examples_a_read):
    write_youtube8m(tmp_path, level="video", train_videos=43, val_videos=1, test_videos=1, videos_per_shard=10)
    epochs, num_reads = [], []
    for size in (0, examples_a_read):
        datamodule = opened(tmp_path, "fit", batch_size=5)
        dataset, reads = datamodule.train_dataset, []
        dataset.read_together = size
        dataset.read = lambda indices, read=dataset.read, reads=reads: reads.append(indices) or read(indices)
        epochs.append(list(datamodule.train_dataloader()))
        num_reads.append(len(reads))
    assert num_reads == [9, {7: 9, 16: 3, 1024: 1}[examples_a_read]]
    for alone, together in zip(*epochs, strict=True):
        assert alone.pop("id") == together.pop("id")
        torch.testing.assert_close(together, alone, rtol=0, atol=0)

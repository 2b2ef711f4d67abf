"""Views and joined datasets as the splits of a datamodule."""

import numpy as np
import torch

from batchwell.datamodules import BaseDataModule, BinarizedArrayDataModule, SlotDataModule, Table, join_datasets
from batchwell.transforms import Slot
from tests.support.helpers import ready


class Made(BaseDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def load_split(self, split):
        return self.make()


def values(data):
    data.setup("test")
    return next(iter(data.test_dataloader()))["x"].tolist()


def watched_table(tmp_path):
    table = Table({"x": np.arange(4)})
    table.watched_files = [tmp_path / "source"]
    table.watched_files[0].touch()
    return table


def test_setup_notices_other_rows_of_the_same_files(tmp_path):
    table, rows = watched_table(tmp_path), [0, 1]
    data = Made(lambda: table.select(rows))
    assert values(data) == [0, 1]
    rows[:] = [2, 3]
    assert values(data) == [2, 3]


def test_setup_notices_a_change_in_a_joined_part_that_has_no_files(tmp_path):
    table, extra = watched_table(tmp_path), [8]
    data = Made(lambda: join_datasets([table, Table({"x": np.array(extra)})]))
    assert values(data) == [0, 1, 2, 3, 8]
    extra[0] = 9
    assert values(data) == [0, 1, 2, 3, 9]


def test_joined_images_have_the_mean_of_all():
    images = np.random.default_rng(0).integers(0, 256, (9, 4, 4), np.uint8)
    data = ready(BinarizedArrayDataModule(images, val_size=3), "fit")
    data.datasets["train"] = join_datasets([data.train_dataset, data.val_dataset])
    assert torch.equal(data.train_mean, ready(BinarizedArrayDataModule(images), "fit").train_mean)
    assert len(next(iter(data.train_dataloader()))["image"]) == 9


def test_every_joined_part_takes_the_vocabulary_of_a_checkpoint():
    slots, examples = {"x": Slot("category")}, [{"x": "b"}, {"x": "c"}]
    data = ready(SlotDataModule(slots, train=examples, val=examples[:1], test=examples))
    data.datasets["test"] = join_datasets([data.test_dataset, data.val_dataset])
    data.use_saved_spec(ready(SlotDataModule(slots, train=[{"x": "a"}, *examples])).spec)
    assert values(data) == [1, 2, 1]

"""Options that come as a config library's containers are saved as plain ones."""

from collections import UserDict, UserList, UserString

import numpy as np
import torch

from batchwell.datamodules import YouTube8MDataModule, write_shards
from batchwell.models import VideoClassifier
from batchwell.saving.plain import to_plain, without_numpy
from tests.support.helpers import quiet_trainer


def test_any_mapping_or_sequence_becomes_plain_and_text_stays():
    value = UserDict(a=UserList([np.int8(1), range(2), ("bc", b"d")]))
    for plain in (without_numpy(value), to_plain(value, "value")):
        assert repr(plain) == "{'a': [1, [0, 1], ('bc', b'd')]}"
        assert (type(plain), type(plain["a"])) == (dict, list)
    assert without_numpy(text := UserString("ab")) is text


def test_a_run_with_such_options_loads_with_weights_only():
    write_shards("poses", ({"id": n, "labels": [n % 3], "pose": np.ones((2, 4))} for n in range(6)))
    options = {"features": UserDict(pose=4), "train_files": UserList(["train*"]), "classes": UserList([2, 0])}
    model = VideoClassifier("attention", hidden_sizes=UserList([3, 2]), decay_at_epochs=UserList([1]))
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(model, YouTube8MDataModule("poses", num_classes=3, val_files=None, **options))
    trainer.save_checkpoint("model.ckpt")
    assert torch.load("model.ckpt", weights_only=True)["hyper_parameters"]["hidden_sizes"] == [3, 2]
    loaded = YouTube8MDataModule.load_from_checkpoint("model.ckpt", weights_only=True)
    assert (loaded.wanted, loaded.classes) == ({"pose": ("pose", 4)}, [2, 0])

import json
from unittest import mock

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader

from tests.support.helpers import indices, quiet_trainer, ready
from tests.support.jobs import Net
from tests.support.numbers import AddNoise, Numbers


def noise_by_index(loader):
    return {i: row for batch in loader for i, row in zip(batch["index"].tolist(), batch["noise"].tolist(), strict=True)}


def test_each_pass_is_the_next_epoch_whichever_loader_makes_it():
    datamodule = ready(Numbers())
    first, second = indices(datamodule.train_dataloader()), indices(datamodule.train_dataloader())
    assert first != second
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(24))  # noqa: RUF017
    loader = datamodule.train_dataloader()
    assert isinstance(loader, DataLoader)
    assert loader.dataset is datamodule.train_dataset
    for set_epoch in (loader.set_epoch, loader.sampler.set_epoch, datamodule.set_epoch):
        set_epoch(0)
        assert [indices(loader), indices(loader)] == [first, second]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3},
        {"read_ahead": 2},
        {"pin_memory": True, "persistent_workers": True},
    ],
    ids=str,
)
def test_batches_do_not_depend_on_how_they_are_read(options):
    plain, other = ready(Numbers()).train_dataloader(), ready(Numbers(**options)).train_dataloader()
    state = torch.get_rng_state()
    for _ in range(2):
        torch.testing.assert_close(list(other), list(plain), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_noise_depends_on_seed_and_epoch_but_not_on_batch_size():
    loader = ready(Numbers(seed=1)).train_dataloader()
    first = noise_by_index(loader)
    assert first == noise_by_index(ready(Numbers(seed=1, batch_size=7)).train_dataloader())
    assert first != noise_by_index(loader)
    assert first != noise_by_index(ready(Numbers(seed=2)).train_dataloader())


def test_evaluation_ignores_seed_and_epoch():
    loader = ready(Numbers(seed=1)).test_dataloader()
    first = noise_by_index(loader)
    loader.set_epoch(5)
    assert first == noise_by_index(loader) == noise_by_index(ready(Numbers(seed=2)).predict_dataloader())


def test_the_default_seed_follows_seed_everything():
    seed_everything(7, verbose=False)
    followed = indices(ready(Numbers()).train_dataloader())
    assert followed == indices(ready(Numbers(seed=7)).train_dataloader())
    assert followed != indices(ready(Numbers(seed=0)).train_dataloader())


def test_train_subset_is_fixed_random_and_nested():
    def members(subset, seed):
        return {
            i
            for batch in indices(ready(Numbers(100, train_subset=subset, seed=seed)).train_dataloader())
            for i in batch
        }

    assert members(10, seed=1) == members(0.1, seed=2) != set(range(10))
    assert len(members(10, seed=1)) == 10
    assert members(10, seed=1) < members(30, seed=1)
    with pytest.raises(ValueError, match="train_subset=101"):
        members(101, seed=1)


def test_transforms_run_in_their_stages():
    def mark(name):
        return lambda batch: {**batch, "trail": [*batch.get("trail", []), name]}

    stages = {"transforms": [mark("all")], "train_transforms": [mark("train")]}
    datamodule = ready(Numbers(**stages, device_transforms=[mark("device"), lambda batch: tuple(batch["trail"])]))
    assert next(iter(datamodule.train_dataloader())) == ("all", "train", "device")
    assert next(iter(datamodule.val_dataloader())) == ("all", "device")
    assert list(datamodule.spec["fields"]) == ["x", "index", "trail"]


def test_spec_is_plain_and_describes_the_transformed_batch():
    spec = ready(Numbers()).spec
    assert json.loads(json.dumps(spec)) == spec
    assert spec["fields"]["noise"] == {"shape": [3], "dtype": "float32", "form": "tensor"}
    assert spec["splits"] == {"train": 24, "val": 5, "test": 11, "predict": 11}
    assert spec["protocol"]["benchmark"] is False


def test_a_split_that_is_resized_in_place_is_marked():
    datamodule = ready(Numbers())
    datamodule.test_dataset.size, datamodule.test_dataset.lengths = 3, None
    assert "The test dataset was changed after setup." in datamodule.spec["split_departures"]["test"]
    assert not datamodule.is_altered("val")


def test_a_dataset_gives_single_examples_to_a_stock_loader():
    dataset = ready(Numbers()).val_dataset
    torch.testing.assert_close(next(iter(DataLoader(dataset, batch_size=5))), dataset.batch(torch.arange(5).numpy()))
    assert [example["index"] for example in dataset] == list(range(5))
    assert dataset[-1]["index"] == 4


def fail(batch):
    raise ValueError("line 3 is bad")


def test_an_error_in_a_worker_keeps_its_message():
    with pytest.raises(ValueError, match=r"^line 3 is bad$"):
        list(ready(Numbers(num_workers=1, transforms=[fail])).train_dataloader())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"eval_batch_size": 1.5},
        {"num_workers": -1},
        {"train_subset": 1.5},
        {"seed": -1},
        {"transforms": AddNoise()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Numbers(**options)


def test_use_before_setup_says_what_to_call():
    with pytest.raises(ValueError, match=r"setup\('test'\)"):
        Numbers().test_dataloader()


def test_an_example_over_the_budget_goes_alone_with_a_warning():
    datamodule = ready(Numbers(max_frames=10))
    with pytest.warns(UserWarning, match="longer than max_frames=10"):
        batches = indices(datamodule.train_dataloader())
    assert [3] in batches


def test_a_plain_loop_after_fit_serves_whole_new_epochs():
    datamodule, trainer = Numbers(), quiet_trainer(max_steps=8)
    trainer.fit(Net(), datamodule)
    loader, expected = trainer.train_dataloader, ready(Numbers()).train_dataloader()
    expected.set_epoch(2)
    assert [indices(loader), indices(loader)] == [indices(expected), indices(expected)]


def test_fast_dev_run_works_and_overfit_batches_says_why_not():
    model = Net()
    quiet_trainer(fast_dev_run=2).fit(model, Numbers())
    assert [event[0] for event in model.events if event[0] != "end"] == ["train", "train", "val"]
    with pytest.raises(ValueError, match=r"overfit_batches.*train_subset"):
        quiet_trainer(overfit_batches=2, max_epochs=1).fit(Net(), Numbers())


@pytest.mark.parametrize(("devices", "num_warnings"), [(1, 0), (4, 1)])
def test_several_devices_are_said_to_multiply_the_batch(caplog, devices, num_warnings):
    data = Numbers(batch_size=5)
    data.trainer = trainer = quiet_trainer()
    trainer.state.status = TrainerStatus.RUNNING
    with mock.patch.object(type(trainer), "world_size", devices):
        data.setup("fit")
    assert caplog.text.count("Each of the 4 devices takes batch_size=5, so a step's batch is 4 times") == num_warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from batchwell.datamodules import SlotDataModule
from batchwell.models import SequenceClassifier
from batchwell.transforms import Slot
from tests.support.helpers import quiet_trainer
from tests.support.samples import SENTENCE_SLOTS, TWELVE_SLOTS, random_samples, sentences


@pytest.mark.parametrize("encoder", ["conv", "lstm"])
def test_learns_scores_exactly_and_loads_without_data(tmp_path, encoder):
    held_out = sentences(47, seed=1)
    for sample in held_out[-5:]:  # in the short last batch, where a mean of batch means would overweigh them
        sample["label"] = 1 - sample["label"]
    data = SlotDataModule(SENTENCE_SLOTS, train=sentences(400), val=held_out, test=held_out, batch_size=20)
    model, fitter = SequenceClassifier(encoder, learning_rate=0.01), quiet_trainer(max_epochs=2)
    fitter.fit(model, data)
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    (scores,) = fitter.test(model, data, verbose=False)
    assert scores["test/accuracy"] == pytest.approx(42 / 47)
    assert scores["test/loss"] == pytest.approx(model.loss(data.test_dataset.batch(np.arange(47))).item(), rel=1e-5)

    loaded = SequenceClassifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    unlabelled = SlotDataModule(SENTENCE_SLOTS, predict=[{"tokens": [5, 1]}, {"tokens": [0, 7, 7]}])
    assert quiet_trainer().predict(loaded, unlabelled)[0]["prediction"].tolist() == [1, 0]

    other = SlotDataModule(SENTENCE_SLOTS | {"tokens": Slot("index", 21, levels=1)}, test=held_out)
    with pytest.raises(ValueError, match="input dim was 20 and is now 21"):
        quiet_trainer().test(loaded, other)


@pytest.mark.parametrize("encoder", ["conv", "lstm"])
@pytest.mark.parametrize("name", [name for name, slot in TWELVE_SLOTS.items() if slot.levels])
def test_logits_depend_on_neither_the_batch_nor_padding(encoder, name):
    def batches(**options):
        data = SlotDataModule(TWELVE_SLOTS, test=random_samples(0, 6), **options)
        data.setup("test")
        return data.spec, list(data.test_dataloader())

    spec, (whole,) = batches()
    model = SequenceClassifier(encoder, input_slot=name, label_slot="index0", spec=spec)
    assert_close(torch.cat([model(batch) for batch in batches(batch_size=1, pad=True)[1]]), model(whole))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize(("encoder", "name"), [("conv", "sparse_float1"), ("lstm", "dense2")])
def test_trains_in_other_precisions(precision, encoder, name):
    data = SlotDataModule(TWELVE_SLOTS, train=random_samples(0, 8), val=random_samples(1, 8))
    fitter = quiet_trainer(max_epochs=1, precision=precision)
    fitter.fit(SequenceClassifier(encoder, input_slot=name, label_slot="index0"), data)
    assert fitter.callback_metrics["val/loss"].item() == pytest.approx(np.log(5), abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_slot": "words"}, "'words'.*id, tokens, label"),
        ({"input_slot": "label"}, "levels=1 or 2"),
        ({"label_slot": "id"}, "must name an index slot"),
        ({"windows": []}, "at least one window"),
    ],
)
def test_options_that_do_not_fit_are_explained(options, message):
    data = SlotDataModule(SENTENCE_SLOTS, train=sentences(2))
    data.setup("fit")
    with pytest.raises(ValueError, match=message):
        SequenceClassifier(**options, spec=data.spec)

import copy
import math
import shutil
from itertools import groupby, product

import numpy as np
import pytest
import soundfile
import torch
from lightning.fabric.utilities import move_data_to_device
from scipy.signal import resample_poly

from batchwell import Ragged, transcribe
from batchwell.datamodules import FuelSpeechDataModule, SpeechDataModule, TIMITDataModule
from batchwell.models import FrameClassifier, SpeechCTC
from batchwell.models.metrics import PhoneErrorRate
from batchwell.synthetic.timit import write_timit
from batchwell.transforms import AddBoundaries, ConvReshape, Pad, Subsample, WindowFeatures
from tests.support.helpers import quiet_trainer, ready, write_json_lines
from tests.support.speech_files import FUEL, random_batch

SMALL = {"hidden_size": 8, "num_layers": 2, "channels": 4, "dropout": 0.0}
SPEC = {
    "fields": {"features": {"shape": [None, 3, 4]}, "phonemes": {}, "frame_labels": {}},
    "phones": ["a", "b", "c", "d", "e"],
}
each_model = pytest.mark.parametrize(("kind", "encoder"), [*product([SpeechCTC, FrameClassifier], ["lstm", "conv"])])


def channel_batch(**sizes):
    return ConvReshape()(random_batch(width=12, **sizes))


def fitted(model, data, **options):
    run = quiet_trainer(**{"max_epochs": 1, **options})
    run.fit(model, data)
    run.save_checkpoint("model.ckpt")
    return model


def predictions(model, data, **options):
    return [phones for batch in quiet_trainer().predict(model, data, **options) for phones in batch["phones"]]


def audio_of(corpus, name):
    speaker, sentence = name.upper().split("_")
    return next(corpus.glob(f"*/*/{speaker}/{sentence}.WAV"))


def negated(batch):
    return {**batch, "features": -batch["features"]}


@each_model
def test_padding_changes_no_loss_and_no_prediction(kind, encoder):
    model, ragged = kind(encoder=encoder, spec=SPEC, **SMALL), channel_batch()
    padded = Pad(fill={"features": math.nan, "phonemes": 3})(ragged)
    padded["features"] = torch.nn.functional.pad(padded["features"], (0, 0, 0, 0, 0, 7), value=1e9)
    assert torch.equal(model.loss(padded), model.loss(ragged))
    assert model.predict_step(padded) == model.predict_step(ragged)
    for row, logits in enumerate(model(padded).to_list()):
        torch.testing.assert_close(model({"features": ragged["features"].select([row])}).values, logits)


def test_the_ctc_loss_sums_over_every_path_and_the_best_path_is_decoded():
    model, logits = SpeechCTC(spec=SPEC, **SMALL), torch.randn(4, 6)
    paths = [path for path in product(range(6), repeat=4) if [p for p, _ in groupby(path) if p != 5] == [2, 2]]
    likelihood = sum(logits.softmax(1)[range(4), path].prod() for path in paths)
    losses = model.losses(Ragged.from_list([logits]), {"phonemes": Ragged.from_list([[2, 2]])})
    torch.testing.assert_close(losses[0], -likelihood.log() / 2)
    assert model.decode(Ragged.from_list([torch.eye(6)[[5, 0, 0, 5, 0, 1]], torch.eye(6)[[1]]])) == [[0, 0, 1], [1]]


def test_an_utterance_too_short_for_ctc_is_named_and_does_no_harm():
    model = SpeechCTC(spec=SPEC, **SMALL)
    with pytest.warns(UserWarning, match="u1 has 2 frames, but CTC needs 3"):
        model.loss(channel_batch(frames=(9, 2), labels=(3, 3))).backward()
    assert all(weights.grad.isfinite().all() for weights in model.parameters())


@pytest.mark.parametrize("kind", [SpeechCTC, FrameClassifier])
def test_labels_beyond_the_phones_are_refused(kind):
    with pytest.raises(ValueError, match="AddBoundaries"):
        kind(spec=SPEC, **SMALL).loss(AddBoundaries(5)(channel_batch()))


@pytest.mark.gpu
@each_model
def test_gpu_matches_cpu(kind, encoder, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, batch = kind(encoder=encoder, spec=SPEC, **SMALL), Pad()(channel_batch())
    twin, moved = copy.deepcopy(model).cuda(), move_data_to_device(batch, "cuda")
    losses = [model.loss(batch), twin.loss(moved)]
    for loss in losses:
        loss.backward()
    assert twin.predict_step(moved) == model.predict_step(batch)
    found, expected = (
        [loss, *(w.grad for w in net.parameters())] for loss, net in zip(losses, (model, twin), strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_model
def test_trains_in_mixed_precision(corpus, kind, encoder, accelerator):
    data = TIMITDataModule(corpus, alignments=True, device_transforms=[ConvReshape(quaternion=True)])
    run = quiet_trainer(
        accelerator=accelerator, devices=1, precision="bf16-mixed", max_epochs=1, num_sanity_val_steps=0
    )
    run.fit(kind(encoder=encoder, **SMALL), data)
    assert all(run.callback_metrics[name].isfinite() for name in ("train/loss", "val/loss", "val/per"))


def test_the_synthetic_corpus_is_learnable(tmp_path):
    corpus = write_timit(tmp_path, train_speakers=8, val_speakers=1, test_speakers=1, seconds=1.0)
    data = TIMITDataModule(corpus, max_frames=500, phone_set=39, alignments=True, transforms=[Subsample(2)])
    model = FrameClassifier(hidden_size=32, num_layers=1, dropout=0.0, learning_rate=0.02, schedule="cosine")
    (scores,) = quiet_trainer().test(fitted(model, data, max_epochs=5), data, verbose=False)
    assert scores["test/accuracy"] > 0.7


def test_scores_are_those_of_the_predictions_at_any_batch_size(corpus):
    data = ready(TIMITDataModule(corpus, alignments=True))
    model = FrameClassifier(spec=data.spec, **SMALL)
    (predicted,) = quiet_trainer().predict(model, data)
    said, framewise = ([[*map(data.phones.index, row)] for row in predicted[key]] for key in ("phones", "frame_phones"))
    rate = PhoneErrorRate(data.phones, data.spec["scored_as"])
    rate.update(said, [example["phonemes"].tolist() for example in data.test_dataset])
    truth = torch.cat([example["frame_labels"] for example in data.test_dataset])
    accuracy = (Ragged.from_list(framewise).values == truth)[truth >= 0].float().mean()
    loss = model.loss(next(iter(data.test_dataloader())))
    expected = {"test/per": rate.compute().item(), "test/accuracy": accuracy.item(), "test/loss": loss.item()}
    for options in ({}, {"batch_size": 3, "pad": False}):
        (scores,) = quiet_trainer().test(model, TIMITDataModule(corpus, alignments=True, **options), verbose=False)
        interval = {"test/per_ci_low": rate.interval()[0], "test/per_ci_high": rate.interval()[1]}
        assert scores == pytest.approx(expected | interval, rel=1e-5)
    assert model.protocol == {"scoring": "kaldi", "scored_phones": 39, "decoding": "best path"}


@each_model
def test_a_checkpoint_alone_transcribes_as_predict_does(corpus, own_corpus, kind, encoder):
    steps = {"transforms": [Subsample(np.int64(2)), WindowFeatures(3)], "device_transforms": [ConvReshape()]}
    data = TIMITDataModule(corpus, alignments=True, num_bins=23, **steps)
    expected = predictions(fitted(kind(encoder=encoder, **SMALL), data), data)
    assert all(expected)
    ids = [example["id"] for example in data.predict_dataset]
    assert [transcribe("model.ckpt", audio_of(corpus, name)) for name in ids] == expected
    loaded = kind.load_from_checkpoint("model.ckpt", weights_only=True)
    assert transcribe(loaded, audio_of(corpus, ids[0])) == expected[0]

    shutil.rmtree(own_corpus / "TRAIN")
    untranscribed = write_json_lines(
        own_corpus / "new.jsonl", [{"audio_filepath": str(audio_of(corpus, n))} for n in ids]
    )
    for elsewhere in (
        TIMITDataModule(own_corpus, num_bins=23, **steps),
        SpeechDataModule(predict=untranscribed, num_bins=23, **steps),
    ):
        assert predictions(kind(encoder=encoder, **SMALL), elsewhere, ckpt_path="model.ckpt") == expected


def test_transcribe_takes_other_rates_and_asks_for_foreign_transforms(corpus):
    data = TIMITDataModule(corpus, device_transforms=[negated])
    expected = predictions(fitted(SpeechCTC(**SMALL), data), data)[0]
    audio = audio_of(corpus, data.predict_dataset[0]["id"])
    with pytest.raises(ValueError, match="trained behind negated"):
        transcribe("model.ckpt", audio)
    assert transcribe("model.ckpt", audio, device_transforms=[negated]) == expected
    soundfile.write("48k.flac", resample_poly(soundfile.read(audio)[0], 3, 1)[:, None].repeat(2, 1), 48_000)
    assert {*transcribe("model.ckpt", "48k.flac", device_transforms=[negated])} & {*expected}
    with pytest.raises(ValueError, match="checkpoint comes first"):
        transcribe(audio, "model.ckpt")


def test_testing_needs_only_the_test_speakers(corpus, own_corpus):
    speakers = {"val_speakers": ["mcpm0"], "test_speakers": ["fdhc0"]}
    data = TIMITDataModule(corpus, **speakers)
    expected = quiet_trainer().test(fitted(SpeechCTC(**SMALL), data), data, verbose=False)
    shutil.rmtree(own_corpus / "TRAIN")
    elsewhere = TIMITDataModule(own_corpus, **speakers)
    assert quiet_trainer().test(SpeechCTC(**SMALL), elsewhere, ckpt_path="model.ckpt", verbose=False) == expected


def test_a_model_of_stored_features_takes_no_audio():
    fitted(SpeechCTC(**SMALL), FuelSpeechDataModule(FUEL))
    with pytest.raises(ValueError, match="precomputed features"):
        transcribe("model.ckpt", "any.wav")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phone_set": 39}, "phone_set was 48 and is now 39"),
        ({"deltas": False}, "deltas was True and is now False"),
        ({"normalize": False}, "normalize was True and is now False"),
        ({"transforms": [Subsample(2)]}, "Subsample"),
    ],
)
def test_data_that_differs_from_the_models_is_refused(corpus, options, message):
    model = SpeechCTC(spec=ready(TIMITDataModule(corpus)).spec, **SMALL)
    with pytest.raises(ValueError, match=message):
        quiet_trainer().test(model, TIMITDataModule(corpus, **options))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SpeechCTC, {"encoder": "conv"}, "Add ConvReshape"),
        (SpeechCTC, {"scoring": "qcnn"}, "phone_set=61"),
        (FrameClassifier, {}, "alignments=True"),
    ],
)
def test_a_model_says_what_its_data_lacks(corpus, kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(spec=ready(TIMITDataModule(corpus)).spec, **options)

"""Encoders of the user's own, and the quaternion CNN."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from batchwell import transcribe
from batchwell.cli import main
from batchwell.datamodules import SpeechDataModule, TIMITDataModule
from batchwell.models import FrameClassifier, SpeechCTC
from batchwell.models.layers import QuaternionConv2d, QuaternionLinear
from batchwell.transforms import ConvReshape, Pad
from tests.support.helpers import QUIET, read_json_lines, ready, write_json_lines
from tests.support.jobs import assert_carries_on, train
from tests.support.speech_files import random_batch, write_speech

MODULE = """
from torch import nn

class Halving(nn.Module):
    def __init__(self, width: int = 6):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyConv1d(width, 2, stride=2), nn.Dropout(0.2), nn.Tanh())

    def forward(self, inputs, lengths):
        inputs = inputs if inputs.ndim == 3 else inputs[:, ::160, None]
        lengths = lengths if inputs.shape[2] > 1 else lengths // 160
        return self.layers(inputs.mT).mT, lengths // 2
"""


@pytest.fixture
def halving(monkeypatch, tmp_path):
    Path("my_encoders.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("my_encoders").Halving
    sys.modules.pop("my_encoders", None)


@pytest.mark.parametrize("features", ["fbank", "waveform"])
def test_an_own_encoder_from_yaml_is_scored_and_transcribes_but_is_never_imported_by_a_checkpoint(
    halving, features, capsys
):
    entries = write_speech(["ab a", "b", "ba"])
    write_json_lines(Path("m.jsonl"), entries)
    Path("own.yaml").write_text(f"""
model: {{class_path: SpeechCTC, init_args: {{encoder: {{class_path: my_encoders.Halving, init_args: {{width: 5}}}}}}}}
data:
  class_path: SpeechDataModule
  init_args: {{train: m.jsonl, test: m.jsonl, units: characters, features: {features}}}
trainer: {{max_epochs: 1}}
""")
    main(["fit", "--config=own.yaml", *QUIET])
    main(["test"])
    main(["predict"])
    said = [row["text"] for row in read_json_lines("runs/own/predictions.jsonl")]
    assert any(said)
    assert "test/wer" in json.loads(Path("runs/own/results.json").read_text())["metrics"]
    assert Path("runs/own/errors.txt").exists()
    capsys.readouterr()
    main(["transcribe", "runs/own", "clips"])
    assert capsys.readouterr().out == "".join(f"u{row}\t{text}\n" for row, text in enumerate(said))

    checkpoint = "runs/own/checkpoints/last.ckpt"
    del sys.modules["my_encoders"]
    for load in (SpeechCTC.load_from_checkpoint, lambda path: transcribe(path, "clips/u0.flac")):
        with pytest.raises(ValueError, match=r"own encoder, a my_encoders\.Halving.*encoder="):
            load(checkpoint)
    assert "my_encoders" not in sys.modules
    model = SpeechCTC.load_from_checkpoint(checkpoint, encoder=halving(5), weights_only=True)
    assert "".join(transcribe(model, "clips/u0.flac")).split() == said[0].split()


def test_an_own_encoder_resumes_exactly(halving, tmp_path):
    entries = write_speech(["a b", "b"] * 5)

    def job():
        return SpeechCTC(encoder=halving, encoder_learning_rate=0.01), SpeechDataModule(entries, max_frames=150)

    whole = train(job, save_in=tmp_path, max_epochs=2)
    assert [group["lr"] for group in whole.trainer.optimizers[0].param_groups] == [1e-3, 0.01]
    assert_carries_on(train(job, resume=whole.checkpoints["e1b1"], max_epochs=2), whole, "e1b1")


def test_a_frame_classifier_that_shortens_time_is_scored_on_every_frame(halving, corpus):
    data, model = ready(TIMITDataModule(corpus, alignments=True)), FrameClassifier(encoder=halving())
    model.use_spec(data.spec)
    (batch,) = data.test_dataloader()
    assert (
        len(model.losses(logits := model(batch), batch))
        == (batch["frame_labels"] >= 0).sum()
        > 1.9 * len(logits.values)
    )


class Wrong(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, inputs, lengths):
        return self.result(inputs, lengths)


SPEC = {"fields": {"features": {"shape": [None, 4, 5]}, "phonemes": {}}, "phones": list("abcde")}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda inputs, lengths: inputs.flatten(2), "as two tensors"),
        (lambda inputs, lengths: (inputs.flatten(2).transpose(0, 1), lengths), r"gave outputs \[200, 2, 20\]"),
        (lambda inputs, lengths: (inputs.flatten(2)[:, ::2], lengths), "must return the lengths of its outputs"),
    ],
)
def test_a_broken_contract_is_named(result, message):
    with pytest.raises((TypeError, ValueError), match=f"Wrong.*{message}"):
        SpeechCTC(encoder=Wrong(result), spec=SPEC)


def test_a_subclass_may_build_an_encoder_of_ragged_frames():
    class Flat(nn.Module):
        def forward(self, frames):
            return frames.map(lambda values: values[:, :4])

    class Subclass(SpeechCTC):
        def build(self, spec):
            super().build(spec)
            self.encoder = Flat()

    assert Subclass(hidden_size=2, spec=SPEC).loss(Pad()(random_batch())).isfinite()


def hamilton(one, other):
    (a, b, c, d), (e, f, g, h) = one, other
    return torch.stack(
        [
            a * e - b * f - c * g - d * h,
            a * f + b * e + c * h - d * g,
            a * g - b * h + c * e + d * f,
            a * h + b * g - c * f + d * e,
        ]
    )


def test_a_linear_layer_sums_hamilton_products():
    layer, inputs = QuaternionLinear(12, 8), torch.randn(4, 3)
    nn.init.normal_(layer.bias)
    expected = hamilton(layer.weight, inputs[:, None]).sum(2).flatten() + layer.bias
    torch.testing.assert_close(layer(inputs.flatten()), expected)
    with pytest.raises(ValueError, match="multiples of 4"):
        QuaternionLinear(6, 8)


def test_a_convolution_sums_hamilton_products_over_its_window():
    layer, maps = QuaternionConv2d(8, 12, (3, 2), stride=(2, 1), bias=False), torch.randn(4, 2, 5, 4)
    found = layer(maps.view(1, 8, 5, 4))[0]
    for row, column in ((0, 0), (1, 2)):
        window = maps[:, None, :, 2 * row : 2 * row + 3, column : column + 2]
        torch.testing.assert_close(found[:, row, column], hamilton(layer.weight, window).sum((2, 3, 4)).flatten())


def test_quaternion_weights_start_at_hes_variance():
    assert QuaternionLinear(400, 400).real_weight().var().item() == pytest.approx(2 / 400, rel=0.05)


def test_the_papers_network_has_its_published_size():
    spec = {
        **SPEC,
        "fields": {**SPEC["fields"], "features": {"shape": [None, 4, 41]}},
        "phones": list(map(str, range(61))),
    }
    with torch.device("meta"):
        models = [
            SpeechCTC(encoder=name, num_layers=10, channels=256, hidden_size=1024, spec=spec)
            for name in ("quaternion", "real_twin")
        ]
    assert [round(sum(each.numel() for each in model.parameters()) / 1e6, 1) for model in models] == [8.1, 32.1]


def test_padding_does_not_reach_the_quaternion_cnn():
    spec = {**SPEC, "fields": {**SPEC["fields"], "features": {"shape": [None, 4, 4]}}}
    model = SpeechCTC(encoder="quaternion", num_layers=2, channels=8, hidden_size=8, spec=spec).eval()
    batch = ConvReshape(quaternion=True)(random_batch(width=12))
    for row, logits in enumerate(model(Pad(fill={"features": math.nan})(batch)).to_list()):
        torch.testing.assert_close(model({"features": batch["features"].select([row])}).values, logits)

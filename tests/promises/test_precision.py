"""Scores in half and double precision."""

from functools import partial

import pytest
import torch

from batchwell.datamodules import TIMITDataModule, YouTube8MDataModule
from batchwell.models import ConvVAE, FrameClassifier, SpeechCTC, VideoClassifier
from batchwell.models.layers import MaskedBatchNorm
from tests.support.helpers import quiet_trainer
from tests.support.jobs import FAMILIES, make_job, train

PRECISIONS = ["bf16-mixed", "bf16-true", "64-true"]


def video(encoder, corpora):
    model = VideoClassifier(encoder, embedding_size=4, lstm_size=2, hidden_sizes=(16, 16), num_clusters=2, mixup=0.2)
    return model, YouTube8MDataModule(corpora / "youtube8m", num_classes=16, batch_size=4)


def framewise(corpora):
    return FrameClassifier(hidden_size=4, num_layers=1), TIMITDataModule(corpora / "timit", alignments=True)


JOBS = {
    **{family: partial(make_job, family) for family in FAMILIES},
    **{encoder: partial(video, encoder) for encoder in ("lstm", "attention_cluster", "logistic", "moe", "attention")},
    "framewise": framewise,
    "conv vae": lambda corpora: (ConvVAE(test_samples=4, val_samples=2), make_job("images")[1]),
}


@pytest.mark.parametrize("name", JOBS)
def test_every_model_trains_in_each_precision_and_scores_as_in_float32(tmp_path, corpora, name):
    job = partial(JOBS[name], corpora)
    checkpoint = train(job, save_in=tmp_path, max_epochs=1, limit_val_batches=0).checkpoints["e0end"]
    (expected,) = quiet_trainer().test(*job(), checkpoint, verbose=False)
    for precision in PRECISIONS:
        (found,) = quiet_trainer(precision=precision).test(*job(), checkpoint, verbose=False)
        for score, value in expected.items():
            # Rounding may swap two near-equal predictions, and these splits have about ten examples.
            rough = {"rel": 0.01} if score in ("test/nll", "test/loss") else {"abs": 0.1, "rel": 0.1}
            assert found[score] == pytest.approx(value, **({"abs": 1e-4} if precision == "64-true" else rough)), (
                precision
            )
        (model, data), trainer = job(), quiet_trainer(precision=precision, max_steps=2, limit_val_batches=0)
        trainer.fit(model, data)
        assert all(weights.isfinite().all() for weights in model.parameters())


def test_the_mean_loss_of_many_batches_in_bfloat16(corpora):
    class Steady(SpeechCTC):
        def losses(self, logits, batch):
            return torch.full((301,), 1.01, dtype=torch.float32)

    data = TIMITDataModule(corpora / "timit", max_frames=None, batch_size=1)
    (scores,) = quiet_trainer(precision="bf16-true").test(Steady(hidden_size=2, num_layers=1), data, verbose=False)
    assert scores["test/loss"] == pytest.approx(1.01, abs=1e-5)


def test_running_statistics_reach_their_target_in_bfloat16():
    layer, rows = MaskedBatchNorm(1).bfloat16(), torch.tensor([[96.0], [104.0]], dtype=torch.bfloat16)
    for _ in range(150):
        layer(rows)
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((100, 32), rel=1e-4)

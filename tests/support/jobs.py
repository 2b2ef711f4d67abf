"""Small training jobs, one for each family of data, and the means to run them again from any checkpoint."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torchmetrics import MeanMetric

from batchwell.callbacks import ExactResume
from batchwell.datamodules import BinarizedArrayDataModule, SlotDataModule, TIMITDataModule, YouTube8MDataModule
from batchwell.models import VAE, SequenceClassifier, SpeechCTC, VideoClassifier
from batchwell.synthetic import write_timit, write_youtube8m
from batchwell.transforms import Slot, SpecAugment
from tests.support.helpers import quiet_trainer
from tests.support.numbers import Numbers

FAMILIES = ("images", "speech", "video", "slots")


class Net(LightningModule):
    """A user's own model, with dropout, sampling and a schedule by step and by epoch."""

    def __init__(self, schedule="step"):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 1))
        self.schedule = schedule
        self.mean_index = MeanMetric()
        self.events = []

    def training_step(self, batch):
        self.events.append(("train", self.current_epoch, batch["index"].tolist()))
        inputs = torch.cat([batch["x"], batch["noise"]], dim=1)
        return (self.layers(inputs + torch.randn_like(inputs)) - batch["x"]).square().mean()

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch))

    def validation_step(self, batch):
        torch.rand(1)  # evaluation that draws numbers must not disturb training

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("val", self.global_step))

    def test_step(self, batch):
        self.mean_index.update(batch["index"])
        self.log("test/mean_index", self.mean_index, batch_size=len(batch["index"]))

    def predict_step(self, batch):
        return batch["noise"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.schedule}]


def write_corpora(folder):
    write_timit(folder / "timit", train_speakers=4, val_speakers=1, test_speakers=1, sentences=5, seconds=0.6)
    sizes = {"train_videos": 23, "val_videos": 11, "test_videos": 7, "videos_per_shard": 9}
    write_youtube8m(folder / "youtube8m", **sizes, min_frames=2, max_frames=5)
    return folder


def make_job(family, corpora=None, **loader):
    """A new model and datamodule. Each has a handful of batches per epoch, and awkward split sizes."""
    rng = np.random.default_rng(0)
    if family == "numbers":
        return Net(loader.pop("schedule", "step")), Numbers(**loader)
    if family == "images":
        train, test = (rng.integers(0, 256, (size, 6, 6), np.uint8) for size in (30, 11))
        model = VAE(num_layers=2, objective="dreg", hidden_sizes=[8, 6], latent_sizes=[4, 2], test_samples=20)
        return model, BinarizedArrayDataModule(train, test, val_size=7, batch_size=4, **loader)
    if family == "speech":
        datamodule = TIMITDataModule(corpora / "timit", max_frames=260, train_transforms=[SpecAugment()], **loader)
        return SpeechCTC(hidden_size=4, num_layers=2, dropout=0.3), datamodule
    if family == "video":
        model = VideoClassifier("nextvlad", num_clusters=2, expansion=1, hidden_sizes=(8, 4))
        return model, YouTube8MDataModule(corpora / "youtube8m", num_classes=16, batch_size=4, **loader)
    samples = [(rng.integers(50, size=rng.integers(0, 9)).tolist(), i % 2) for i in range(41)]
    slots = {"tokens": Slot("index", 50, levels=1), "label": Slot("index", 2)}
    splits = {"train": samples[:23], "val": samples[23:30], "test": samples[30:]}
    return SequenceClassifier(dropout=0.5), SlotDataModule(slots, **splits, max_frames=24, **loader)


class Recorder(Callback):
    """Notes each training batch, and saves a checkpoint in every hook where users save them."""

    def __init__(self, folder=None):
        self.folder, self.seen, self.checkpoints = folder, [], {}

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.seen.append((trainer.current_epoch, batch_idx, batch["index"].tolist()))
        self.save(trainer, f"e{trainer.current_epoch}b{batch_idx + 1}")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save(trainer, f"e{trainer.current_epoch}val{trainer.global_step}")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, f"e{trainer.current_epoch}end")

    def save(self, trainer, name):
        if self.folder:
            self.checkpoints[name] = Path(self.folder, f"{name}.ckpt")
            trainer.save_checkpoint(self.checkpoints[name], weights_only=False)


def train(job, *, save_in=None, resume=None, callbacks=(), **options):
    """Fits a job, and returns a Recorder that also holds the Trainer, the model and a digest of its weights."""
    torch.default_generator.manual_seed(12345 if resume else 0)  # a resume must not need the old state
    model, datamodule = job()
    run = Recorder(save_in)
    trainer = quiet_trainer(callbacks=[ExactResume(), run, *callbacks], **{"max_epochs": 3, **options})
    trainer.fit(model, datamodule, ckpt_path=resume, weights_only=True)
    weights = b"".join(value.cpu().numpy().tobytes() for value in model.state_dict().values())
    run.trainer, run.model, run.weights = trainer, model, hashlib.sha256(weights).hexdigest()
    return run


def assert_carries_on(resumed, whole, name, accumulate=1):
    """The resumed run took exactly the batches after checkpoint `name`, and ended with the same weights."""
    checkpoint = torch.load(whole.checkpoints[name], weights_only=True)
    done = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]
    epoch, step, _ = whole.seen[done - 1]
    is_within_epoch = done < len(whole.seen) and whole.seen[done][0] == epoch
    replayed = (step + 1) % accumulate if is_within_epoch else 0
    assert resumed.seen == whole.seen[done - replayed :], name
    assert resumed.weights == whole.weights, name

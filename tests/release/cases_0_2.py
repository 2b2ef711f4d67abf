"""The datamodules, options and models that were new in version 0.2.0."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal

from batchwell.datamodules import write_shards
from batchwell.models import LatentModel
from batchwell.synthetic import write_youtube8m
from tests.support.helpers import write_json_lines
from tests.support.image_files import write_mnist
from tests.support.shards import write_audioset
from tests.support.speech_files import write_an4, write_pretrained, write_speech


def write_data(folder):
    """Adds their synthetic data to that of version 0.1.0."""
    rng = np.random.default_rng(2)
    write_mnist(folder / "FashionMNIST", train=14)
    write_an4(folder / "an4")
    write_audioset(folder / "audioset", clips_per_file=6)
    sizes = {"train_videos": 9, "val_videos": 5, "test_videos": 2, "videos_per_shard": 7}
    write_youtube8m(folder / "segment", level="segment", min_frames=6, max_frames=12, **sizes)
    poses = ({"id": n, "labels": [n % 3], "pose": rng.random((2 + n % 4, 4))} for n in range(24))
    write_shards(folder / "poses", poses, videos_per_shard=6)

    entries = write_speech(["Go on.", "no, go", "ON NO"] * 3, folder / "clips")
    write_json_lines(folder / "words.jsonl", [{**e, "audio_filepath": f"clips/{e['id']}.flac"} for e in entries])
    (kaldi := folder / "kaldi").mkdir()
    (kaldi / "wav.scp").write_text("".join(f"{each['id']} data/clips/{each['id']}.flac\n" for each in entries))
    (kaldi / "text").write_text("".join(f"{each['id']} {each['text']}\n" for each in entries))
    (kaldi / "utt2spk").write_text("".join(f"{each['id']} {each['speaker']}\n" for each in entries))

    words = ["a", "Fine", "dull", "film", "isn't", "!"]
    for split, size in (("train", 19), ("test", 5)):
        rows = (f"{' '.join(rng.choice(words, rng.integers(1, 6)))},{('bad', 'good')[n % 2]}\n" for n in range(size))
        (folder / f"{split}.csv").write_text("text,label\n" + "".join(rows))

    network = write_pretrained(folder / "wav2vec2")
    for weights in network.parameters():  # how transformers draws them differs between its versions
        values = np.random.default_rng(weights.shape).normal(0, 0.3, weights.shape)
        weights.detach().copy_(torch.from_numpy(values))
    network.save_pretrained(folder / "wav2vec2")


class OwnLatentModel(LatentModel):
    def __init__(self, latent_size: int = 2, test_samples: int = 20):
        super().__init__(test_samples=test_samples, val_samples=5, learning_rate=0.01)
        self.encoder, self.decoder = nn.Linear(16, latent_size), nn.Linear(latent_size, 16)

    def log_weights(self, image, k):
        pixels = image.flatten(1)
        latent = (posterior := Normal(self.encoder(pixels), 1)).rsample([k])
        densities = Normal(0, 1).log_prob(latent) - posterior.log_prob(latent)
        return Bernoulli(logits=self.decoder(latent)).log_prob(pixels).sum(-1) + densities.sum(-1)


class OwnEncoder(nn.Module):
    def __init__(self, width: int = 3):
        super().__init__()
        self.layer = nn.LazyLinear(width)

    def forward(self, inputs, lengths):
        return self.layer(inputs).tanh(), lengths


AN4 = {"data_dir": "data", "download": False, "max_frames": 70}
WORDS = {"train": "data/words.jsonl", "val": "data/words.jsonl", "test": "data/words.jsonl", "max_frames": 110}
SPEEDS = {"speed_perturbation": [0.9, 1.0, 1.1]}
CLIPS = {"data_dir": "data/audioset", "val_share": 0.2, "batch_size": 4}
SEGMENTS = {"data_dir": "data/segment", "num_classes": 16, "val_share": 0.3, "batch_size": 4, "features": ["audio"]}
POSES = {"data_dir": "data/poses", "features": ["pose"], "num_classes": 3, "batch_size": 4}
POSES |= {"val_files": None, "val_share": 0.25, "predict_files": "train*"}
TEXT = {
    "slots": {"text": {"kind": "text", "split": "words", "lowercase": True}, "label": {"kind": "category"}},
    "train": "data/train.csv",
    "val": "data/test.csv",
    "test": "data/test.csv",
}
DATAMODULES = {
    "fashion mnist": ("BinarizedFashionMNIST", {"data_dir": "data", "batch_size": 3, "download": False, "val_size": 2}),
    "an4, speeds": ("AN4", {**AN4, **SPEEDS}),
    "an4, words by speaker": ("AN4", {**AN4, "units": "words", "normalize": "speaker"}),
    "waveforms, speeds": ("Speech", {**WORDS, **SPEEDS, "units": "characters", "features": "waveform"}),
    "kaldi": (
        "Speech",
        {"train": "data/kaldi", "test": "data/kaldi", "text_normalization": "basic", "max_frames": 110},
    ),
    "audioset": ("AudioSet", CLIPS),
    "audioset, balanced": ("AudioSet", {**CLIPS, "sampling": "balanced", "classes": ["Dog", 0]}),
    "segments": ("YouTube8MSegments", SEGMENTS),
    "own features": ("YouTube8M", POSES),
    "own features, a window": ("YouTube8M", {**POSES, "shuffle_window": 2}),
    "own features, weights": (
        "YouTube8M",
        {**POSES, "val_share": 0, "test_files": "train*", "sample_weights": [1, 3] * 12},
    ),
    "text, budget": ("Slot", {**TEXT, "max_frames": 10}),
    "text, fixed": ("Slot", {**TEXT, "batch_size": 4, "pad": True}),
}

_IMAGES = "BinarizedArray", {"train": "data/train.npy", "test": "data/test.npy", "val_size": 3, "batch_size": 4}
_CONV = {"channels": 2, "encoder_depth": 1, "decoder_depth": 1, "hidden_size": 3, "latent_size": 2, "prior_steps": 0}
_CONV |= {"warmup_steps": 3, "test_samples": 20, "val_samples": 5}
_FEW_BINS = {"units": "characters", "text_normalization": "basic", "num_bins": 3}
_QUATERNIONS = [{"class_path": "batchwell.transforms.ConvReshape", "init_args": {"quaternion": True}}]
_CNN = {"hidden_size": 4, "num_layers": 1, "channels": 4, "schedule": "cosine"}
# With fewer units all clips score alike, and rounding decides their ranks.
_ATTENTION = {"encoder": "attention", "hidden_sizes": [6, 6], "top_k": 2, "optimizer": "adamw", "schedule": "cosine"}
OWN_ENCODER = {"class_path": f"{__name__}.OwnEncoder"}
_PRETRAINED = {"class_path": "batchwell.models.PretrainedEncoder", "init_args": {"name": "data/wav2vec2", "layer": 2}}
RUNS = {
    "conv-vae": ("ConvVAE", _CONV, *_IMAGES),
    "conv-vae-flow": ("ConvVAE", {**_CONV, "prior_steps": 1, "schedule_epochs": 2, "objective": "iwae"}, *_IMAGES),
    "own-latent": (f"{__name__}.OwnLatentModel", {}, *_IMAGES),
    "an4": ("SpeechCTC", {"hidden_size": 2, "num_layers": 1}, "AN4", {**AN4, **SPEEDS, "num_bins": 3}),
    **{
        name: (
            "SpeechCTC",
            {**_CNN, "encoder": name},
            "Speech",
            {**WORDS, **_FEW_BINS, "device_transforms": _QUATERNIONS},
        )
        for name in ("quaternion", "real_twin")
    },
    "own-encoder": ("SpeechCTC", {"encoder": OWN_ENCODER}, "Speech", {**WORDS, **_FEW_BINS}),
    "pretrained": (
        "SpeechCTC",
        {"encoder": _PRETRAINED},
        "Speech",
        {**WORDS, "units": "words", "features": "waveform"},
    ),
    "audioset": ("VideoClassifier", {**_ATTENTION, "mixup": 1.0}, "AudioSet", {**CLIPS, "classes": [0, 1, 2]}),
    "segments": ("VideoClassifier", _ATTENTION, "YouTube8MSegments", SEGMENTS),
    "own-features": ("VideoClassifier", {"encoder": OWN_ENCODER, "top_k": 2}, "YouTube8M", POSES),
    "text": (
        "SequenceClassifier",
        {"input_slot": "text", "embedding_size": 3, "hidden_size": 2},
        "Slot",
        {**TEXT, "batch_size": 4},
    ),
}
TUNED_RUNS = ("own-encoder",)

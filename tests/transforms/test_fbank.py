import numpy as np
import pytest
import torch

from batchwell import Ragged
from batchwell.datamodules.speech.audio import read_audio
from batchwell.transforms import Deltas, Fbank, Pad
from tests.support.speech_files import UTTERANCE

TOLERANCE = 5e-3


def kaldi_fbank(samples, num_bins=40, energy=True, sample_rate=16_000, frame_ms=25.0, hop_ms=10.0):
    import kaldi_native_fbank as kaldi  # not at the top, since `make gpu` collects this file without it

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq = 0, sample_rate
    options.frame_opts.frame_length_ms, options.frame_opts.frame_shift_ms = frame_ms, hop_ms
    options.mel_opts.num_bins, options.use_energy = num_bins, energy
    extractor = kaldi.OnlineFbank(options)
    extractor.accept_waveform(sample_rate, (samples * 32768).tolist())
    extractor.input_finished()
    return np.stack([extractor.get_frame(frame) for frame in range(extractor.num_frames_ready)])


def assert_like_kaldi(samples, **options):
    found = Fbank(**options).compute(torch.from_numpy(samples))
    np.testing.assert_allclose(found, kaldi_fbank(samples, **options), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"energy": False, "num_bins": 80},
        {"sample_rate": 8000},
        {"sample_rate": 22050},
        {"frame_ms": 32, "hop_ms": 8},
    ],
)
def test_matches_kaldi(corpus, options):
    assert_like_kaldi(read_audio(corpus / f"{UTTERANCE}.WAV", 16_000), **options)


@pytest.mark.parametrize("length", [400, 559, 560, 400 + 160 * 511, 400 + 160 * 512, 200_000])
def test_matches_kaldi_at_any_length_and_with_an_offset(length):
    assert_like_kaldi(np.random.default_rng(0).normal(0.05, 0.02, length).astype(np.float32))


def test_matches_kaldi_on_digital_silence():
    assert_like_kaldi(np.zeros(1000, np.float32))


@pytest.mark.real_data
def test_matches_kaldi_on_the_whole_sample(real_data):
    paths = sorted((real_data / "timit-sample").rglob("*.WAV"))
    assert len(paths) == 160
    for path in paths:
        assert_like_kaldi(read_audio(path, 16_000))


def test_a_batch_of_int16_gives_each_recordings_features():
    recordings = [torch.randint(-9000, 9000, (length,), dtype=torch.int16) for length in (1000, 399, 0, 400)]
    batch = Fbank()({"audio": Ragged.from_list(recordings)})
    assert list(batch) == ["features"]
    assert batch["features"].lengths.tolist() == [4, 0, 0, 1]
    for features, samples in zip(batch["features"].to_list(), recordings, strict=True):
        torch.testing.assert_close(features, Fbank().compute(samples / 32768))


def test_deltas_use_kaldis_filters_and_repeat_each_utterances_end_frames():
    utterances = [torch.randn(length, 3) for length in (12, 1, 3)]
    filters = [[0, 0, 0, 0, 100, 0, 0, 0, 0], [0, 0, -20, -10, 0, 10, 20, 0, 0], [4, 4, 1, -4, -10, -4, 1, 4, 4]]
    found = Deltas()({"features": Ragged.from_list(utterances)})["features"].to_list()
    for derivatives, frames in zip(found, utterances, strict=True):
        extended = np.pad(frames.numpy(), [(4, 4), (0, 0)], mode="edge")
        expected = [(np.array(filters) / 100 @ extended[t : t + 9]).ravel() for t in range(len(frames))]
        np.testing.assert_allclose(derivatives, expected, atol=1e-6)


def test_refusals():
    audio = {"audio": Ragged.from_list([torch.zeros(500)])}
    with pytest.raises(TypeError, match="before Pad"):
        Fbank()(Pad()(audio))
    with pytest.raises(TypeError, match="int16"):
        Fbank().compute(torch.zeros(500, dtype=torch.int32))
    with pytest.raises(ValueError, match="Lower num_bins"):
        Fbank(200)
    with pytest.raises(ValueError, match="hop_ms=0"):
        Fbank(hop_ms=0)


@pytest.mark.gpu
def test_gpu_matches_cpu():
    audio = Ragged.from_list([torch.randn(length) / 10 for length in (16_000, 700)])
    found, expected = (Fbank()({"audio": audio.to(device)})["features"] for device in ("cuda", "cpu"))
    assert found.values.is_cuda
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE, check_device=False)

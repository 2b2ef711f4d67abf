"""Recordings whose headers, scale or listed times could lead to the wrong samples."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from batchwell.datamodules import SpeechDataModule
from batchwell.datamodules.speech import audio
from batchwell.datamodules.speech.audio import Clip, read_clip
from tests.support.helpers import ready
from tests.support.speech_files import noise

SAMPLES = noise(19_750)
ID3 = b"ID3\3\0\0\0\0\x10\0" + bytes(2048)


def read(path, *times, **options):
    samples, notices = read_clip(Clip(path, *times, **options), 16_000)
    return np.round(samples * 32768), " ".join(notices)


def assert_reads(expected, path, *times, notice=None, **options):
    samples, notices = read(path, *times, **options)
    assert np.array_equal(samples, expected)
    assert notice in notices if notice else not notices


def saved(name, samples=SAMPLES, **options):
    soundfile.write(name, samples, 16_000, **options)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    ("offset", "duration", "count", "notice"),
    [
        *((None, duration, 19_750, None) for duration in (1.234, 1.23, 1.24, 1.2, 1.3)),
        (None, 1.21, 19_360, "the rest is left out"),
        (None, 1, 16_000, "the rest is left out"),
        (None, 2, 19_750, "may be truncated"),
        (0, 1.23, 19_680, None),
        (0, 1.5, 19_750, "may be truncated"),
    ],
)
def test_a_duration_cuts_unless_it_is_the_files_own_but_for_rounding(offset, duration, count, notice):
    saved("a.wav")
    assert_reads(SAMPLES[:count], "a.wav", offset, duration, notice=notice)


def test_channels_are_chosen_and_samples_are_counted_at_the_files_rate():
    saved("a.wav", np.stack([SAMPLES, SAMPLES[::-1]], 1))
    assert_reads(SAMPLES[::-1], "a.wav", channel=1)
    assert_reads(SAMPLES[777:1777], "a.wav", 777, 1000, channel=0, in_samples=True)
    assert len(read_clip(Clip("a.wav", 777, 1000, in_samples=True), 8000)[0]) == 500
    with pytest.raises(ValueError, match=r"2 channel.*no channel 2. They count from 0"):
        read("a.wav", channel=2)


@pytest.mark.parametrize("size", [0, 2048, 39_000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_wav_whose_header_counts_its_first_block_is_read_whole(size, subtype):
    data = bytearray(saved("a.wav", SAMPLES / 32768, subtype=subtype))
    start = data.index(b"data") + 4
    data[4:8], data[start : start + 4] = struct.pack("<I", start - 4 + size), struct.pack("<I", size)
    Path("a.wav").write_bytes(data)
    assert_reads(SAMPLES, "a.wav", notice="read to the file's end")
    assert_reads(SAMPLES[16_000:], "a.wav", 1, notice="read to the file's end")


@pytest.mark.parametrize(
    "tail", [b"LIST\4\0\0\0INFO", ID3, b"TAG" + b"\1" * 125, bytes(9000), b"\n", b"LIST\xff\0\0\0INFOcut"]
)
def test_what_follows_a_wavs_audio_is_not_taken_for_more(tail):
    Path("a.wav").write_bytes(saved("a.wav") + tail)
    assert_reads(SAMPLES, "a.wav")


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_files_joined_byte_by_byte_are_refused(name):
    Path(name).write_bytes(saved(name) * 3)
    with pytest.raises(ValueError, match="several files joined"):
        read(name)


def test_a_flac_of_unknown_length_is_read_whole_unless_it_is_cut():
    data = bytearray(saved("a.flac"))
    data[21:42] = bytes([data[21] & 0xF0]) + bytes(20)
    Path("a.flac").write_bytes(data)
    assert_reads(SAMPLES, "a.flac")
    assert_reads(SAMPLES[16_000:], "a.flac", 1)
    Path("a.flac").write_bytes(data[:-900])
    with pytest.raises(ValueError, match="damaged"):
        read("a.flac")


@pytest.mark.parametrize("tags", [(b"", b""), (ID3, b"TAG" + bytes(125))])
@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
def test_an_mp3_without_a_length_tag_is_read_whole(mode, tags):
    sound = np.concatenate([noise(44_100) / 32768, np.zeros(88_200), noise(4410) / 32768])
    soundfile.write("a.mp3", sound, 44_100, bitrate_mode=mode, compression_level=0.5)
    tagged, data = read_clip(Clip("a.mp3"), 44_100)[0], Path("a.mp3").read_bytes()
    kilobits = [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320][data[2] >> 4]
    Path("b.mp3").write_bytes(tags[0] + data[144_000 * kilobits // 44_100 + (data[2] >> 1 & 1) :] + tags[1])
    untagged = read_clip(Clip("b.mp3"), 44_100)[0]
    assert len(tagged) == len(sound) < len(untagged) < len(sound) + 3000
    np.testing.assert_allclose(untagged[1105 : 1105 + len(sound)], tagged, atol=1e-5)  # after the codec's delay
    np.testing.assert_allclose(read_clip(Clip("b.mp3", 3), 44_100)[0], untagged[132_300:], atol=1e-5)


@pytest.mark.parametrize("kind", ["MP3", "RF64", "W64", "AU"])
def test_other_formats_are_refused_when_cut(kind):
    Path("a.raw").write_bytes(saved("a.raw", format=kind)[:-2000])
    with pytest.raises(ValueError, match="truncated"):
        read("a.raw")


def test_a_segment_of_a_file_that_cannot_seek():
    saved("a.wav", subtype="GSM610")
    assert_reads(read("a.wav")[0][8000:12_000], "a.wav", 0.5, 0.25)


def test_a_cut_ogg_file_draws_a_notice():
    whole = saved("a.ogg", noise(64_000))
    assert_reads(read("a.ogg")[0][48_000:], "a.ogg", 3)
    for size in (len(whole) - 10, len(whole) // 2):
        Path("a.ogg").write_bytes(whole[:size])
        assert "may be truncated" in read("a.ogg")[1]


def test_the_scale_of_floats_is_that_of_the_whole_file():
    samples = np.concatenate([SAMPLES[:8000] // 9000, SAMPLES]).astype(np.float32)
    wavfile.write("a.wav", 16_000, samples)
    assert_reads(samples, "a.wav", notice="16-bit scale")
    assert_reads(samples[:8000], "a.wav", 0, 0.5, notice="16-bit scale")
    wavfile.write("loud.wav", 16_000, samples / 4096)
    assert_reads(samples * 8, "loud.wav")
    wavfile.write("wide.wav", 16_000, samples * 65536)
    with pytest.raises(ValueError, match=r"Scale them to \[-1, 1\]"):
        read("wide.wav")


def test_upsampling_is_reported_at_every_start(caplog):
    soundfile.write("a.wav", SAMPLES, 8000)
    entries = [{"audio_filepath": "a.wav", "text": "a"}] * 2
    for _ in range(2):
        caplog.clear()
        ready(SpeechDataModule(entries))
        assert "2 recordings, such as" in caplog.text
        assert "lists 1 recording(s) a second time" in caplog.text
        assert "a rate of 8,000 Hz, which leaves all above 4,000 Hz empty" in caplog.text
    caplog.clear()
    ready(SpeechDataModule(entries[:1], sample_rate=8000, num_bins=23))
    assert not caplog.text


def test_the_limit_on_length_shrinks_at_high_rates_and_max_seconds_passes_over_it(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    soundfile.write("a.flac", np.zeros(384_000), 384_000)
    with pytest.raises(ValueError, match="at 384,000 Hz an utterance may last"):
        read("a.flac")
    entries = [{"audio_filepath": "a.flac", "text": "a", "offset": 0, "duration": seconds} for seconds in (1, 0.4)]
    assert len(ready(SpeechDataModule(entries, max_seconds=0.5)).train_dataset) == 1

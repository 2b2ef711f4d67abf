"""Writes a synthetic corpus in TIMIT's folder layout and file formats."""

import shutil
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from batchwell.datamodules.speech.phone_sets import PHONES, fold
from batchwell.datamodules.timit.splits import CORE_TEST_SPEAKERS, DEV_SPEAKERS, SA_SENTENCES
from batchwell.datamodules.timit.tree import SYNTHETIC_MARKER

SAMPLE_RATE = 16_000
_FFT_SIZE, _HOP = 256, 128
_SILENCE = "h#"
_UNVOICED = ("ch", "f", "hh", "k", "p", "s", "sh", "t", "th")
# The lowest and the highest values of three formants.
_VOICED_FORMANTS_HZ = ([250, 900, 2400], [900, 2400, 4200])
_UNVOICED_FORMANTS_HZ = ([1500, 3000, 5000], [3000, 5000, 7500])
# The speakers that the timit-sample config holds out come first, so that it runs on this corpus too.
_FIRST_TRAIN_SPEAKERS = ("fvmh0", "maeb0", "mcpm0")
_NOTICE = "Synthetic sounds in TIMIT's formats, written by batchwell. This is not speech, and not TIMIT.\n"


def write_timit(
    folder: str | Path,
    *,
    train_speakers: int = 16,
    val_speakers: int = 2,
    test_speakers: int = 2,
    sentences: int = 8,
    seconds: float = 3.0,
    seed: int = 0,
) -> Path:
    """Writes a small, learnable corpus of SPHERE and `.PHN` files, marked as synthetic, and returns its folder.

    Each phone is a buzz or a hiss with formants of its own, and each speaker has a pitch and a vocal tract length.
    Held-out speakers take their names from the standard lists, so the default split works.

    Args:
        folder: Where `TRAIN` and `TEST` go. An earlier synthetic corpus there is replaced.
        train_speakers: The number of training speakers; TIMIT has 462.
        val_speakers: The number of development speakers, up to 50.
        test_speakers: The number of core test speakers, up to 24.
        sentences: The utterances of each speaker, beside SA1 and SA2.
        seconds: The mean length of an utterance. Lengths spread about as TIMIT's do.
        seed: Decides the voices and what they say, but not how a phone sounds.
    """
    for name, value, low, high in (
        ("train_speakers", train_speakers, 1, 26**3),
        ("val_speakers", val_speakers, 0, len(DEV_SPEAKERS)),
        ("test_speakers", test_speakers, 0, len(CORE_TEST_SPEAKERS)),
        ("sentences", sentences, 1, 1000),
        ("seconds", seconds, 0.2, 60),
    ):
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value}.")
    root = Path(folder).expanduser()
    _clear_synthetic_corpus(root)
    invented = (f"{'fm'[n % 2]}{''.join(letters)}9" for n, letters in enumerate(product(ascii_lowercase, repeat=3)))
    speakers = [("TRAIN", name) for name in [*_FIRST_TRAIN_SPEAKERS, *invented][:train_speakers]]
    speakers += [("TEST", name) for name in DEV_SPEAKERS[:val_speakers] + CORE_TEST_SPEAKERS[:test_speakers]]
    names = [*SA_SENTENCES, *(f"{'sx' if n % 8 < 5 else 'si'}{n + 3}" for n in range(sentences))]
    for number, (part, speaker) in enumerate(tqdm(speakers, "Synthesizing", unit="speaker", disable=None, leave=False)):
        rng = np.random.default_rng([seed, *speaker.encode()])
        pitch = rng.uniform(170, 230) if speaker[0] == "f" else rng.uniform(95, 135)
        tract = rng.uniform(0.97, 1.03)
        speaker_folder = root / part / f"DR{number % 8 + 1}" / speaker.upper()
        speaker_folder.mkdir(parents=True)
        spectra = _spectra(tract)
        for name in names:
            phones, bounds = _random_phones(rng, seconds)
            samples = _synthesize(rng, phones, bounds, pitch, spectra)
            _write_utterance(speaker_folder / name.upper(), samples, phones, bounds)
    return root


def _clear_synthetic_corpus(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    parts = [path for path in root.iterdir() if path.name.upper() in ("TRAIN", "TEST")]
    if parts and not (root / SYNTHETIC_MARKER).exists():
        raise FileExistsError(f"{parts[0]} exists and is not a synthetic corpus. Choose another folder.")
    for part in parts:
        shutil.rmtree(part)
    (root / SYNTHETIC_MARKER).write_text(_NOTICE, encoding="utf-8")


def _spectra(tract: float) -> NDArray[np.float64]:
    """The amplitude spectrum of each phone. Phones that are scored alike sound nearly alike."""
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE) / tract
    spectra = []
    for phone in PHONES:
        sound = fold(phone, 39) or phone
        low, high = _UNVOICED_FORMANTS_HZ if sound in _UNVOICED else _VOICED_FORMANTS_HZ
        formants = np.random.default_rng(list(sound.encode())).uniform(low, high)
        formants *= np.random.default_rng(list(phone.encode())).uniform(0.96, 1.04, 3)
        peaks = np.exp(-0.5 * ((hertz[:, None] - formants) / (50 + formants / 25)) ** 2) @ [1.0, 0.6, 0.3]
        loudness = 0.02 if sound == "sil" else 1.0
        spectra.append((peaks + 0.01) * (0.0 if phone == _SILENCE else loudness))
    return np.stack(spectra)


def _random_phones(rng: np.random.Generator, seconds: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Random phones between two silences, and the samples at which they start and end."""
    length = seconds * np.clip(rng.lognormal(-0.036, 0.27), 0.3, 2.5)
    spoken = np.array([number for number, phone in enumerate(PHONES) if phone != _SILENCE])
    # Steps that are no multiple of the count never repeat a phone, which nobody could hear.
    steps = rng.integers(1, len(spoken), max(1, round(length / 0.09) - 2))
    phones = np.r_[PHONES.index(_SILENCE), spoken[steps.cumsum() % len(spoken)], PHONES.index(_SILENCE)]
    shares = np.r_[0, 1.5, rng.uniform(0.6, 1.4, len(steps)), 1.5].cumsum()
    return phones, (shares / shares[-1] * length * SAMPLE_RATE).astype(np.int64)


def _synthesize(
    rng: np.random.Generator,
    phones: NDArray[np.int64],
    bounds: NDArray[np.int64],
    pitch: float,
    spectra: NDArray[np.float64],
) -> NDArray[np.float32]:
    phone_of_sample = np.repeat(phones, np.diff(bounds))
    hertz = pitch * np.linspace(1.1, 0.9, len(phone_of_sample))
    buzz = np.diff(np.cumsum(hertz / SAMPLE_RATE).astype(int), prepend=0) * np.sqrt(SAMPLE_RATE / pitch)
    hiss, room = rng.standard_normal((2, len(phone_of_sample)), dtype=np.float32)
    unvoiced = np.array([fold(phone, 39) in _UNVOICED for phone in PHONES])
    source = torch.from_numpy(np.where(unvoiced[phone_of_sample], hiss, buzz + 0.1 * hiss)).float()
    window = torch.hann_window(_FFT_SIZE)
    frames = torch.stft(source, _FFT_SIZE, _HOP, window=window, return_complex=True)
    frames *= torch.from_numpy(spectra[np.r_[phone_of_sample, phone_of_sample[-1]][::_HOP]].T).float()
    voice = torch.istft(frames, _FFT_SIZE, _HOP, window=window, length=len(source)).numpy()
    return np.asarray(0.1 * voice + 0.0005 * room, dtype=np.float32)


def _write_utterance(
    stem: Path, samples: NDArray[np.float32], phones: NDArray[np.int64], bounds: NDArray[np.int64]
) -> None:
    import soundfile

    soundfile.write(stem.with_suffix(".WAV"), samples, SAMPLE_RATE, format="NIST", subtype="PCM_16")
    lines = (f"{start} {end} {PHONES[phone]}\n" for start, end, phone in zip(bounds, bounds[1:], phones, strict=False))
    stem.with_suffix(".PHN").write_text("".join(lines), encoding="utf-8")

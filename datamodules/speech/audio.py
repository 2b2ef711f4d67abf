"""Reads RIFF, NIST SPHERE, FLAC and whatever else libsndfile knows, by content and not by extension."""

import os
import re
from math import gcd
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from soundfile import SoundFile

MAX_SECONDS = 30 * 60
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4_000, 384_000
_BLOCK_SAMPLES = 1 << 20
_SPHERE_HEADER_BYTES = 1024
# Programs that write to a pipe cannot go back to fill in a size, and leave one of about 2 or 4 GiB.
_UNKNOWN_RIFF_SIZE = 0x7FFF_0000


class IncompleteCorpusError(ValueError):
    """A split is there but lacks a file. Unlike a split that is absent, it is never passed over."""


def read_audio(
    path: Path, sample_rate: int, *, offset: float = 0.0, duration: float | None = None, exact_rate: bool = False
) -> NDArray[np.float32]:
    """Returns a recording as mono samples in [-1, 1]. Channels are averaged, and other rates are resampled.

    Args:
        path: The file.
        sample_rate: The rate wanted, in Hz.
        offset: The seconds to skip.
        duration: The seconds to read, by default all the rest.
        exact_rate: Whether to refuse another rate, as when labels count samples.
    """
    import soundfile

    with path.open("rb", buffering=0) as file:
        head = file.read(_SPHERE_HEADER_BYTES)
        sphere_header = head if head.startswith(b"NIST_1A") else b""
        if re.search(rb"sample_coding[^\n]*shorten", sphere_header):
            raise ValueError(f"{path} is SPHERE compressed with shorten. Convert it first: sph2pipe -f wav IN OUT.")
        file.seek(0)
        try:
            # By descriptor, as soundfile would otherwise trust an extension such as .raw. It closes its own copy.
            with soundfile.SoundFile(os.dup(file.fileno())) as sound:
                _check_header(path, sound, sphere_header)
                samples, rate = _read_mono(path, sound, offset, duration), sound.samplerate
        except soundfile.LibsndfileError as error:
            raise ValueError(
                f"{path} is damaged or is not audio ({error.error_string}). Expected WAV, FLAC or NIST SPHERE."
            ) from None
    if exact_rate and rate != sample_rate:
        raise ValueError(f"{path} has {rate:,} Hz, but its labels count samples at {sample_rate:,} Hz. Resample it.")
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite. Export the recording again.")
    return resample(samples, rate, sample_rate)


def resample(samples: NDArray[np.float32], rate: int, new_rate: int) -> NDArray[np.float32]:
    """Changes the rate of mono samples, with a polyphase filter."""
    if rate == new_rate:
        return samples
    from scipy.signal import resample_poly

    common = gcd(rate, new_rate)
    return np.asarray(resample_poly(samples, new_rate // common, rate // common), dtype=np.float32)


def _check_header(path: Path, sound: "SoundFile", sphere_header: bytes) -> None:
    if not MIN_SAMPLE_RATE <= sound.samplerate <= MAX_SAMPLE_RATE:
        raise ValueError(
            f"{path} declares {sound.samplerate:,} Hz; expected {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}."
        )
    if not sound.frames:
        raise ValueError(f"{path} holds no samples. Copy it again, or remove it.")
    # libsndfile sizes a cut file by what is left of it, and tells only its log.
    count = re.search(rb"sample_count -i (\d+)", sphere_header)
    if count and int(count[1]) > sound.frames:
        raise _truncated(path, sound.frames, int(count[1]), "samples")
    sizes = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_RIFF_SIZE:
        raise _truncated(path, int(sizes[2]), int(sizes[1]), "bytes of audio")


def _read_mono(path: Path, sound: "SoundFile", offset: float, duration: float | None) -> NDArray[np.float32]:
    rate, seconds = sound.samplerate, sound.frames / sound.samplerate
    # Manifests round their durations, so a segment may reach a little past the end.
    if offset + (duration or 0) > seconds + 0.1:
        raise ValueError(f"{path} lasts {seconds:.2f} s, less than offset {offset} plus duration {duration or 0}.")
    start = min(round(offset * rate), sound.frames)
    wanted = sound.frames - start if duration is None else min(sound.frames - start, round(duration * rate))
    if wanted > MAX_SECONDS * rate:
        raise ValueError(
            f"{path} declares {wanted / rate:,.0f} s of audio; an utterance may last {MAX_SECONDS:,} s. Split it."
        )
    if start:
        sound.seek(start)
    # In blocks, so that memory follows the samples that are there and not the header's claim.
    blocks, done = [np.empty(0, np.float32)], 0
    while done < wanted:
        block = sound.read(min(wanted - done, _BLOCK_SAMPLES // sound.channels), dtype="float32", always_2d=True)
        if not len(block):
            raise _truncated(path, start + done, sound.frames, "samples")
        blocks.append(block[:, 0] if sound.channels == 1 else block.mean(1))
        done += len(block)
    return np.concatenate(blocks)


def _truncated(path: Path, found: int, declared: int, unit: str) -> ValueError:
    return ValueError(f"{path} is truncated: it holds {found:,} of the {declared:,} {unit} declared. Copy it again.")

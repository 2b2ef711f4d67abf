"""An epoch of cached speech features, and filterbanks, on a synthetic corpus of TIMIT's size."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from batchwell.batch.containers import Batch
from batchwell.datamodules.speech.audio import read_audio
from batchwell.datamodules.timit.datamodule import TIMITDataModule
from batchwell.synthetic.timit import write_timit
from batchwell.transforms.fbank import INT16_SCALE, Fbank
from benchmarks.harness import Side, Work, compare

SAMPLE_RATE = 16_000
NUM_RECORDINGS = 400
LIST_BATCH_SIZE = 32  # about the mean size of a batch of 10,000 frames

Example = dict[str, Any]


def run(folder: Path) -> Iterator[str]:
    """Every peer starts from features that are normalised already, or from samples in memory."""
    write_timit(folder, train_speakers=462, val_speakers=1, test_speakers=1)
    lhotse = f"{__name__}:lhotse_epoch"
    yield compare(
        "An epoch of cached 123-wide speech features, normalised and padded",
        Side("batchwell `TIMITDataModule`", f"{__name__}:our_epoch"),
        [
            Side("Lhotse, bucketing on stored features", lhotse, options={"by_hand": False}),
            Side("Lhotse's sampler and storage + `pad_sequence`", lhotse, options={"by_hand": True}),
            Side("in-memory list + `pad_sequence`, batches of 32", f"{__name__}:list_epoch"),
            Side("the same list, given batchwell's batches", f"{__name__}:list_epoch", options={"our_batches": True}),
        ],
        floors=[Side("copying every frame once, in order", f"{__name__}:copy_epoch")],
        amount=len(_datamodule(folder).train_dataset),
        unit="utterances/s",
        arguments={"folder": folder},
        passes=9,
    )
    yield compare(
        "Filterbanks: energy and 40 mel bins",
        Side("batchwell `Fbank`", f"{__name__}:our_fbank"),
        [
            Side("Lhotse, a recording at a time", f"{__name__}:lhotse_fbank", options={"batch_size": 1}),
            Side("Lhotse, 8 of similar length at a time", f"{__name__}:lhotse_fbank", options={"batch_size": 8}),
            Side("kaldi-native-fbank", f"{__name__}:kaldi_fbank"),
        ],
        floors=[Side("the Fourier transforms alone", f"{__name__}:fourier_transforms")],
        amount=sum(map(len, _recordings(folder))) / SAMPLE_RATE,
        unit="times real time",
        arguments={"folder": folder},
        tolerance=5e-3,
    )


def our_epoch(folder: Path) -> Work:
    """The datamodule with its defaults."""
    return _epoch(_datamodule(folder).train_dataloader())


def list_epoch(folder: Path, our_batches: bool = False) -> Work:
    """What people write by hand. Given our batches, it pads as little as we do."""
    data = _datamodule(folder)
    examples: Any = _examples(data)
    if not our_batches:
        return _epoch(DataLoader(examples, LIST_BATCH_SIZE, shuffle=True, collate_fn=_collate))
    batches = [request.indices.tolist() for request in data.train_dataloader().sampler]
    return _epoch(DataLoader(examples, batch_sampler=batches, collate_fn=_collate))


def lhotse_epoch(folder: Path, by_hand: bool) -> Work:
    """Lhotse on an eager manifest and uncompressed features, with its own padding or with a quicker one."""
    from lhotse import CutSet, Features, MonoCut, NumpyFilesWriter
    from lhotse.dataset import DynamicBucketingSampler, PrecomputedFeatures

    warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # a lazy one would parse its manifest in every epoch
    cuts, labels, strategy = [], [], PrecomputedFeatures()
    with NumpyFilesWriter(folder / f"lhotse-{by_hand}") as writer:
        for number, example in enumerate(_datamodule(folder).train_dataset):  # type: ignore[arg-type, var-annotated]
            frames, width = example["features"].shape
            storage = (writer.name, str(writer.storage_path), writer.write(str(number), example["features"].numpy()))
            features = Features("fbank", frames, width, 0.01, SAMPLE_RATE, 0, frames / 100, *storage)
            cuts.append(MonoCut(str(number), 0, frames / 100, 0, features=features))
            labels.append(example["phonemes"])

    def load(batch: Any) -> Batch:
        examples = [{"index": int(cut.id), "id": cut.id, "phonemes": labels[int(cut.id)]} for cut in batch]
        if by_hand:
            frames = _pad("features", [torch.from_numpy(cut.load_features()) for cut in batch])
        else:
            frames = _with_mask("features", *strategy(batch))
        return {**frames, **_labels(examples)}

    sampler = DynamicBucketingSampler(CutSet.from_cuts(cuts), max_duration=100, num_buckets=30, shuffle=True)
    return _epoch(DataLoader(_Call(load), sampler=sampler, batch_size=None))


def copy_epoch(folder: Path) -> Work:
    """One pass of memory copies, into a buffer of one batch's size."""
    frames = torch.cat([example["features"] for example in _examples(_datamodule(folder))])
    blocks, buffer = frames.numpy(), np.empty((10_000, frames.shape[1]), np.float32)
    parts = np.split(blocks, range(len(buffer), len(blocks), len(buffer)))

    def one_pass() -> None:
        for part in parts:
            buffer[: len(part)] = part

    return Work(one_pass)


def our_fbank(folder: Path) -> Work:
    """What the datamodules call for each recording."""
    recordings, fbank = _recordings(folder), Fbank()
    return _features(lambda: [fbank.compute(samples) for samples in recordings])


def lhotse_fbank(folder: Path, batch_size: int) -> Work:
    """Lhotse's torch layer with Kaldi's settings, on audio that is scaled and padded beforehand."""
    from lhotse.features.kaldi.layers import Wav2LogFilterBank

    warnings.filterwarnings("ignore", ".*snip_edges")
    layer = Wav2LogFilterBank(num_filters=40, use_energy=True, snip_edges=True, high_freq=0)
    recordings = [samples * INT16_SCALE for samples in _recordings(folder)]
    groups = [recordings[start : start + batch_size] for start in range(0, len(recordings), batch_size)]
    batches = [(pad_sequence(group, batch_first=True), [*map(_num_frames, group)]) for group in groups]

    @torch.inference_mode()
    def extract() -> list[Tensor]:
        return [rows[:count] for audio, counts in batches for rows, count in zip(layer(audio), counts, strict=True)]

    return _features(extract)


def kaldi_fbank(folder: Path) -> Work:
    """Kaldi's own code, on lists of samples that are made beforehand."""
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins, options.use_energy = 0, 40, True
    recordings = [(samples * INT16_SCALE).tolist() for samples in _recordings(folder)]

    def extract(samples: list[float]) -> Tensor:
        fbank = kaldi.OnlineFbank(options)
        fbank.accept_waveform(SAMPLE_RATE, samples)
        return torch.from_numpy(np.array([fbank.get_frame(frame) for frame in range(fbank.num_frames_ready)]))

    return _features(lambda: [*map(extract, recordings)])


def fourier_transforms(folder: Path) -> Work:
    """A 512-point transform for each frame."""
    counts = [*map(_num_frames, _recordings(folder))]
    frames = torch.randn(max(counts), 512)
    return Work(lambda: [torch.fft.rfft(frames[:count]).shape for count in counts])


class _Call(torch.utils.data.Dataset[Batch]):
    def __init__(self, function: Callable[[Any], Batch]) -> None:
        self.function = function

    def __getitem__(self, key: Any) -> Batch:
        return self.function(key)


def _datamodule(folder: Path) -> TIMITDataModule:
    data = TIMITDataModule(folder, cache_dir=folder / "cache")
    data.prepare_data()
    data.setup("fit")
    return data


def _examples(data: TIMITDataModule) -> list[Example]:
    return [{**data.train_dataset[number], "index": number} for number in range(len(data.train_dataset))]


def _collate(examples: list[Example]) -> Batch:
    return {**_pad("features", [example["features"] for example in examples]), **_labels(examples)}


def _labels(examples: list[Example]) -> Batch:
    phonemes, ids, index = ([example[name] for example in examples] for name in ("phonemes", "id", "index"))
    return {**_pad("phonemes", phonemes), "id": ids, "index": torch.tensor(index)}


def _pad(name: str, sequences: list[Tensor]) -> Batch:
    return _with_mask(name, pad_sequence(sequences, batch_first=True), torch.tensor([*map(len, sequences)]))


def _with_mask(name: str, padded: Tensor, lengths: Tensor) -> Batch:
    return {name: padded, f"{name}_lengths": lengths, f"{name}_mask": torch.arange(padded.shape[1]) < lengths[:, None]}


def _epoch(loader: Iterable[Batch]) -> Work:
    def one_pass() -> None:
        for _ in loader:
            pass

    def values() -> dict[str, Any]:
        """Each utterance's labels and the sum of each of its frames, in the order of the corpus."""
        rows = [
            (
                int(index),
                batch["features"][row, batch["features_mask"][row]].double().sum(1),
                batch["phonemes"][row, mask],
            )
            for batch in loader
            for row, (index, mask) in enumerate(zip(batch["index"], batch["phonemes_mask"], strict=True))
        ]
        _, frames, labels = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
        return {"frames": torch.cat(frames).numpy(), "phonemes": torch.cat(labels).numpy()}

    return Work(one_pass, values)


def _recordings(folder: Path) -> list[Tensor]:
    paths = sorted(folder.glob("TRAIN/*/*/*.WAV"))[:NUM_RECORDINGS]
    return sorted((torch.from_numpy(read_audio(path, SAMPLE_RATE)) for path in paths), key=len)


def _num_frames(samples: Tensor) -> int:
    return (len(samples) - 400) // 160 + 1


def _features(extract: Callable[[], list[Tensor]]) -> Work:
    return Work(extract, lambda: {"features": torch.cat(extract()).numpy()})

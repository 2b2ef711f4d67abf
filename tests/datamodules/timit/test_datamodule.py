import shutil

import numpy as np
import pytest
import soundfile
import torch

from batchwell.datamodules import TIMITDataModule
from batchwell.synthetic.timit import write_timit
from batchwell.transforms import Deltas, Fbank, Pad, PadAlignment, Subsample
from tests.support.helpers import assert_same_batch, ready
from tests.support.speech_files import UTTERANCE


def all_batches(folder, **options):
    data = ready(TIMITDataModule(folder, max_frames=400, alignments=True, **options))
    return [batch for split in ("train", "val", "test") for batch in data.loader(split)]


def example(data, name="fvmh0_sx3"):
    return next(example for example in data.train_dataset if example["id"] == name)


def speakers(dataset):
    return sorted({example["id"][:5] for example in dataset})


def as_riff(source, target):
    soundfile.write(target, *soundfile.read(source, dtype="int16"), format="WAV")


def lower_case(root):
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.lower()))


def riff_in_place(root):
    for path in list(root.rglob("*.WAV"))[::2]:
        as_riff(path, path)


def other_extensions(root):
    for number, path in enumerate(list(root.rglob("*.WAV"))):
        path.rename(path.with_suffix([".sph", ".raw", ".WV1", ""][number % 4]))


def nested(root):
    (root / "test" / "é [1] ~x" / "TIMIT").mkdir(parents=True)
    for part in ("TRAIN", "TEST"):
        (root / part).rename(root / "test" / "é [1] ~x" / "TIMIT" / part)


def kaggle(root):
    (root / "data").mkdir()
    for part in ("TRAIN", "TEST"):
        (root / part).rename(root / "data" / part)
        (root / f"{part.lower()}_data.csv").write_text("index,filename\n")
    for path in list(root.rglob("*.WAV")):
        as_riff(path, path.with_suffix(".WAV.wav"))


def nltk(root):
    for folder in list(root.glob("*/DR*/*")):
        folder.rename(root / f"{folder.parent.name}-{folder.name}")
    lower_case(root)


def edited_on_windows(root):
    for path in root.rglob("*.PHN"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b" ", b"\t").replace(b"\n", b" \r\n\r\n"))


def copied_on_macos(root):
    shutil.copytree(root / "TRAIN", root / "__MACOSX" / "TRAIN")
    for path in list(root.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")


def linked(root):
    (root / "TRAIN").rename(root.parent / "elsewhere")
    (root / "TRAIN").symlink_to(root.parent / "elsewhere")
    (root / "TEST" / "loop").symlink_to(root)


@pytest.mark.parametrize(
    "change",
    [lower_case, riff_in_place, other_extensions, nested, kaggle, nltk, edited_on_windows, copied_on_macos, linked],
)
def test_every_kind_of_copy_gives_the_same_batches(corpus, own_corpus, change):
    change(own_corpus)
    for found, expected in zip(all_batches(own_corpus), all_batches(corpus), strict=True):
        assert_same_batch(found, expected)


def test_default_splits_and_their_marks(corpus, caplog):
    data = ready(TIMITDataModule(corpus))
    assert data.split_sizes == {"train": 16, "val": 4, "test": 4, "predict": 4}
    assert (speakers(data.val_dataset), speakers(data.test_dataset)) == (["fadg0"], ["fdhc0"])
    assert not any("_sa" in example["id"] for example in data.train_dataset)
    protocol = data.spec["protocol"]
    assert (protocol["synthetic"], protocol["benchmark"]) == (True, False)
    assert caplog.text.count("partial") == 1
    assert len(ready(TIMITDataModule(corpus, include_sa=True)).train_dataset) == 24
    assert speakers(ready(TIMITDataModule(corpus, test_set="complete")).test_dataset) == ["fadg0", "fdhc0"]


def test_chosen_speakers_leave_the_other_splits(corpus):
    data = ready(TIMITDataModule(corpus, val_speakers=["MCPM0"], test_speakers=["fvmh0", "fadg0"]))
    found = [speakers(data.dataset(split)) for split in ("train", "val", "test")]
    assert found == [["faaa9", "maeb0"], ["mcpm0"], ["fadg0", "fvmh0"]]
    assert data.spec["protocol"]["test_speakers"] == ["fadg0", "fvmh0"]


def test_features_are_normalised_by_the_training_split_alone(corpus):
    raw, data = ready(TIMITDataModule(corpus, normalize=False)), ready(TIMITDataModule(corpus))
    static = Fbank().compute(torch.from_numpy(soundfile.read(corpus / f"{UTTERANCE}.WAV", dtype="float32")[0]))
    assert torch.equal(example(raw)["features"], Deltas()({"features": static[None]})["features"][0])
    frames = torch.cat([example["features"] for example in raw.train_dataset])
    mean, std = frames.mean(0), frames.std(0, correction=0)
    for split in ("train", "val", "test"):
        expected = (raw.dataset(split)[1]["features"] - mean) / std
        torch.testing.assert_close(data.dataset(split)[1]["features"], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("options", "width"), [({}, 123), ({"deltas": False}, 41), ({"energy": False}, 120)])
def test_feature_options(corpus, options, width):
    assert ready(TIMITDataModule(corpus, **options)).spec["fields"]["features"]["shape"] == [None, width]


@pytest.mark.parametrize(
    ("phone_set", "phones", "positions"),
    [
        (61, "h# q ix tcl ao", [0, 0, 1, 1, 2, 4, 4]),
        (48, "sil ix cl ao", [0, 0, -100, -100, 1, 3, 3]),
        (39, "sil ih sil aa", [0, 0, -100, -100, 1, 3, 3]),
    ],
)
def test_frames_take_the_phone_at_their_centre(own_corpus, phone_set, phones, positions):
    # The centres are at 200, 360 ... 1160. None falls within tcl, and the last lies past the labels.
    soundfile.write(own_corpus / f"{UTTERANCE}.WAV", np.random.default_rng(0).normal(0, 0.1, 1360), 16_000)
    (own_corpus / f"{UTTERANCE}.PHN").write_text("0 361 h#\n361 840 q\n840 900 ix\n900 950 tcl\n950 1100 ao\n")
    data = ready(TIMITDataModule(own_corpus, phone_set=phone_set, alignments=True))
    found, labels = example(data), [data.phones.index(phone) for phone in phones.split()]
    assert found["phonemes"].tolist() == labels
    assert found["alignment"].tolist() == positions
    assert found["frame_labels"].tolist() == [labels[position] if position >= 0 else -100 for position in positions]


def test_padding_while_gathering_equals_padding_afterwards(corpus):
    data = ready(TIMITDataModule(corpus, alignments=True))
    ways = (all_batches(corpus), all_batches(corpus, transforms=[Subsample(1)]), all_batches(corpus, pad=False))
    for fused, stepwise, ragged in zip(*ways, strict=True):
        assert list(fused) == list(stepwise)
        assert_same_batch(fused, stepwise)
        assert_same_batch(PadAlignment()(Pad()(ragged)), fused)
    batch = ways[0][0]
    assert (batch["frame_labels"][~batch["features_mask"]] == -100).all()
    assert list(data.train_dataset[0]) == ["features", "phonemes", "frame_labels", "alignment", "id", "index"]


def test_the_cache_is_built_once_and_again_after_each_change(own_corpus, tmp_path):
    def entries_and_example(**options):
        data = ready(TIMITDataModule(own_corpus, cache_dir=tmp_path / "cache", **options))
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/speech/signals/*/table.json")}, example(
            data
        )

    files = sorted(own_corpus.rglob("*"))
    entries, first = entries_and_example()
    assert len(entries) == 3
    assert entries_and_example()[0] == entries_and_example(phone_set=39, alignments=True)[0] == entries
    assert len(entries_and_example(num_bins=23)[0]) == 6
    labels, audio = own_corpus / f"{UTTERANCE}.PHN", own_corpus / f"{UTTERANCE}.WAV"
    labels.write_text(labels.read_text().replace("h#", "zh"))
    assert entries_and_example()[1]["phonemes"][0] == 47 != first["phonemes"][0]
    soundfile.write(audio, soundfile.read(audio)[0][::-1], 16_000, format="NIST")
    assert not torch.allclose(entries_and_example()[1]["features"], first["features"])
    assert sorted(own_corpus.rglob("*")) == files


def test_a_saved_spec_stands_in_for_the_training_split(corpus, own_corpus):
    whole = ready(TIMITDataModule(corpus))
    shutil.rmtree(own_corpus / "TRAIN")
    data = ready(TIMITDataModule(own_corpus), "test")
    for use in (data.test_dataloader, lambda: data.test_dataset[0]):
        with pytest.raises(ValueError, match="training split or from a checkpoint"):
            use()
    data.use_saved_spec(whole.spec)
    assert_same_batch(next(iter(data.test_dataloader())), next(iter(whole.test_dataloader())))


def test_a_training_split_that_lacks_a_file_matters_only_without_a_saved_spec(corpus, own_corpus):
    whole = ready(TIMITDataModule(corpus))
    ready(TIMITDataModule(own_corpus))
    (own_corpus / f"{UTTERANCE}.WAV").unlink()
    (data := TIMITDataModule(own_corpus)).setup("test")
    with pytest.raises(ValueError, match=r"from a checkpoint.*SX3\.PHN has no audio"):
        data.test_dataloader()
    data.use_saved_spec(whole.spec)
    assert_same_batch(next(iter(data.test_dataloader())), next(iter(whole.test_dataloader())))
    for stage in ("fit", None):
        with pytest.raises(ValueError, match=r"SX3\.PHN has no audio"):
            data.setup(stage)


def test_an_option_that_timit_fixes_is_refused():
    with pytest.raises(TypeError, match="TIMITDataModule has no option 'max_seconds'"):
        TIMITDataModule(max_seconds=3)


def test_saved_statistics_win_over_those_of_the_training_split(corpus):
    whole, fewer = ready(TIMITDataModule(corpus)), ready(TIMITDataModule(corpus, val_speakers=["maeb0", "mcpm0"]))
    assert not torch.allclose(example(fewer)["features"], example(whole)["features"], atol=1e-2)
    fewer.use_saved_spec(whole.spec)
    torch.testing.assert_close(example(fewer)["features"], example(whole)["features"])


def cut_audio(stem):
    stem.with_suffix(".WAV").write_bytes(stem.with_suffix(".WAV").read_bytes()[:5000])


def cut_and_converted(stem):
    cut_audio(stem)
    as_riff(stem.with_suffix(".WAV"), stem.with_suffix(".WAV"))


def shorten(stem):
    path = stem.with_suffix(".WAV")
    path.write_bytes(path.read_bytes().replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_audio, r"SX3\.WAV is truncated: it holds 1,988 of"),
        (cut_and_converted, r"SX3\.WAV has 1,988 samples, but SX3\.PHN runs to"),
        (shorten, r"SX3\.WAV .* shorten.*sph2pipe"),
        (lambda stem: soundfile.write(stem.with_suffix(".WAV"), np.zeros(99_999), 8000), r"SX3\.WAV has 8,000 Hz"),
        (lambda stem: stem.with_suffix(".PHN").write_text("0 9 h#\n9 99 xx\n"), r"SX3\.PHN, line 2: 'xx' is not"),
        (lambda stem: stem.with_suffix(".WAV").unlink(), r"SX3\.PHN has no audio"),
        (lambda stem: stem.with_suffix(".PHN").unlink(), r"SX3\.WAV has no \.PHN"),
        (lambda stem: shutil.copytree(stem.parent, stem.parents[3] / "dr1-fvmh0"), "twice.*one copy"),
    ],
)
def test_damage_is_named(own_corpus, damage, message):
    damage(own_corpus / UTTERANCE)
    with pytest.raises(ValueError, match=message):
        TIMITDataModule(own_corpus).prepare_data()


def test_labels_that_end_long_before_the_audio_draw_a_warning(own_corpus):
    soundfile.write(own_corpus / f"{UTTERANCE}.WAV", np.zeros(64_000), 16_000)
    with pytest.warns(UserWarning, match=r"SX3\.PHN ends at sample"):
        TIMITDataModule(own_corpus).prepare_data()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_dir": "nowhere"}, "not a folder.*LDC93S1.*synthesize"),
        ({"test_speakers": ["fadg0"]}, "val split is empty.*val_speakers and test_speakers"),
        ({"test_speakers": ["fvmh9"]}, "test_speakers names fvmh9"),
        ({"test_speakers": ["fvmh0"], "val_speakers": "FVMH0"}, "both name fvmh0"),
        ({"phone_set": 40}, "one of 61, 48, 39"),
        ({"max_frames": 0}, "max_frames"),
    ],
)
def test_mistaken_options_are_named(corpus, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ready(TIMITDataModule(**{"data_dir": corpus, **options}), "fit")


@pytest.mark.parametrize("options", [{}, {"alignments": True, "pad": False}])
def test_the_picture_names_each_phone(corpus, options):
    data = ready(TIMITDataModule(corpus, phone_set=61, **options))
    figure = data.plot(next(iter(data.val_dataloader())))
    figure.savefig("batch.png", dpi=30)
    axes, first = figure.axes[0], data.val_dataset[0]
    ticks = [label.get_text().strip() for top in axes.child_axes for label in top.get_xticklabels()]
    assert ticks == [data.phones[label] for label in first["phonemes"]]
    assert np.array_equal(axes.images[0].get_array(), first["features"][:, 1:41].T.numpy())


def test_the_generator_repeats_and_overwrites_only_its_own(tmp_path):
    def contents(**options):
        write_timit("a", val_speakers=0, test_speakers=0, sentences=1, seconds=0.3, **options)
        return {path: path.read_bytes() for path in tmp_path.glob("a/*/*/*/*")}

    first = contents(train_speakers=1)
    assert len(contents(train_speakers=2)) == 12
    assert contents(train_speakers=1) == first != contents(train_speakers=1, seed=1)
    (tmp_path / "b" / "train").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="not a synthetic corpus"):
        write_timit("b")
    with pytest.raises(ValueError, match="test_speakers must be from 0 to 24"):
        write_timit("c", test_speakers=25)


@pytest.mark.real_data
def test_the_sample_is_found_from_a_parent_folder(real_data):
    data = ready(TIMITDataModule(real_data, val_speakers=["mcpm0"], test_speakers=["fvmh0", "maeb0"]))
    assert data.split_sizes == {"train": 104, "val": 8, "test": 16, "predict": 16}
    assert "fvmh0_si836" in [example["id"] for example in data.test_dataset]
    assert not data.spec["protocol"]["synthetic"]
    assert not data.spec["protocol"]["benchmark"]

import os
import pickle
import pickletools
import tracemalloc

import numpy as np
import pytest

from batchwell.datamodules.youtube8m.paddle_videos import read_paddle_videos
from batchwell.datamodules.youtube8m.pickles import load_plain
from tests.support.shards import contents, expected_contents, made_up_videos, mutated, opened, paddle_entry

VIDEOS = made_up_videos(4)


class Call:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def read(data):
    faults = []
    return expected_contents(read_paddle_videos(data, faults.append)), faults


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_and_array_layout(protocol):
    entries = [paddle_entry(video) for video in VIDEOS]
    entries[1] |= {"feature": np.asfortranarray(VIDEOS[1].rgb), "label": np.array(VIDEOS[1].labels, ">i4")}
    entries[2] |= {"video": VIDEOS[2].id, "nframes": 3, "label": list(np.array(VIDEOS[2].labels))}
    assert read(pickle.dumps(entries, protocol)) == (expected_contents(VIDEOS), [])


def test_frames_are_cut_to_nframes():
    video = VIDEOS[3]
    cut = video._replace(rgb=video.rgb[:2], audio=video.audio[:2])
    assert read(pickle.dumps(paddle_entry(video, nframes=2))) == (expected_contents([cut]), [])


def test_a_pickle_runs_nothing(tmp_path):
    (tmp_path / "train.pkl").write_bytes(pickle.dumps([Call(os.mkdir, str(tmp_path / "ran"))]))
    with pytest.raises(ValueError, match=r"train.pkl, byte \d+: .*mkdir.*only NumPy arrays"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(np.array([None])), "only numbers"),
        (pickle.dumps(Call(np.load, "x")), "only NumPy arrays"),
        (pickle.dumps({(1, 2): 3}), "keys are not text"),
        (pickle.dumps({1, 2}), "holds more than lists"),
        (b"\x80\x02cnumpy\ndtype\n}X\x01\x00\x00\x00aK\x01sb.", "cannot read"),  # sets an attribute of a class
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "truncated"),  # claims a terabyte
        (b"", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_but_plain_values_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        load_plain(data)


def test_claimed_sizes_allocate_nothing():
    assert load_plain(pickle.dumps(Call(np.ndarray, (2**40,)))).array.size == 0
    assert load_plain(b"\x80\x02K\x07r\xff\xff\xff\xff.") == 7  # memo slot 2**32 - 1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (paddle_entry(VIDEOS[3], audio=VIDEOS[1].audio), "4 rgb frames but 2 audio frames"),
        (paddle_entry(VIDEOS[3], nframes=0), "no frames"),
        (paddle_entry(VIDEOS[3], nframes=9), "'nframes' is 9, but the video has 4 frames"),
        (paddle_entry(VIDEOS[3], feature=VIDEOS[3].rgb / 2), "'feature' is float64 [4, 1024]; expected uint8"),
        (paddle_entry(VIDEOS[3], label=[1.5]), "'label' is no list of class numbers"),
        ({"image": 1}, "found the keys ['image']"),
        (7, "expected a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_video_is_named_or_skipped(tmp_path, entry, message):
    (tmp_path / "train.pkl").write_bytes(pickle.dumps([paddle_entry(VIDEOS[0]), entry, paddle_entry(VIDEOS[2])], 2))
    with pytest.raises(ValueError, match=r"train.pkl, video 1: ") as caught:
        opened(tmp_path)
    assert message in str(caught.value)
    with pytest.warns(UserWarning, match=r"train.pkl, video 1: "):
        assert contents(opened(tmp_path, skip_corrupt=True).train_dataset) == expected_contents(VIDEOS[::2])


def test_a_small_pickle_cannot_fill_the_disk():
    data = pickle.dumps([paddle_entry(VIDEOS[3])] * 1000)
    videos, (fault,) = read(data)
    assert len(videos) == 1
    assert "more than the file holds" in fault


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_cut_and_altered_pickles_are_read_or_refused_in_bounded_memory(protocol):
    data, rng = pickle.dumps([paddle_entry(video) for video in VIDEOS[:2]], protocol), np.random.default_rng(protocol)
    places = [min(start + step, len(data) - 1) for _, _, start in pickletools.genops(data) for step in range(3)]
    refused = 0
    tracemalloc.start()
    for _ in range(400):
        videos, faults = read(mutated(data, rng, places))
        # A pickle has no checksum, so an altered value may pass; a wrong shape may not.
        assert all(len(rgb) == 8 * len(audio) > 0 and len(audio) % 128 == 0 for _, _, rgb, audio in videos)
        assert all(fault.startswith(("byte ", "video ")) for fault in faults)
        refused += bool(faults)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 300
    assert peak < 2 << 20

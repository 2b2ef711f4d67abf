import pickle

import pytest
import torch

from batchwell import Ragged
from batchwell.batch.buffers import recycled_empty
from batchwell.transforms import Dequantize, MultiHot, Noise, Pad, SampleSegments


def frames(lengths, width=6):
    return Ragged.from_lengths(torch.randint(0, 256, (sum(lengths), width), dtype=torch.uint8), lengths)


def test_dequantize_takes_any_range():
    values = Dequantize("x", minimum=0, maximum=10)({"x": torch.tensor([0, 51, 255], dtype=torch.uint8)})["x"]
    assert values.tolist() == pytest.approx([10 / 512, 2 + 10 / 512, 10 + 10 / 512])


def test_dequantizing_and_padding_agree_in_any_order():
    batch = {"rgb": frames([3, 0, 5]), "audio": frames([3, 0, 5], 2)}
    before = pickle.loads(pickle.dumps(batch))
    fused = Dequantize(pad=True)(batch)
    torch.testing.assert_close(fused, Pad()(Dequantize()(batch)), rtol=0, atol=0)
    torch.testing.assert_close(fused, Dequantize()(Pad()(batch)), rtol=0, atol=0)
    torch.testing.assert_close(batch, before)


def test_decoding_on_a_device_reads_no_value_from_it():
    host = {"rgb": frames([3, 5]), "audio": frames([3, 5], 2), "labels": Ragged.from_list([[1], [0, 2]])}
    batch = Dequantize(pad=True).sized_for(host)(MultiHot(4)({name: host[name].to("meta") for name in host}))
    assert (batch["rgb"].shape, batch["rgb"].dtype, batch["labels"].shape) == ((2, 5, 6), torch.float32, (2, 4))


def test_segments_take_one_frame_from_each_stratum_in_every_field():
    lengths = [100, 10, 3, 1]
    steps = Ragged.from_list([torch.arange(length) for length in lengths])
    sampled = SampleSegments(10)({"rgb": steps, "audio": steps.map(torch.neg)}, Noise(torch.arange(4)))
    long, exact, short, single = sampled["rgb"].to_list()
    assert (long // 10).tolist() == exact.tolist() == list(range(10))
    assert len(set((long % 10).tolist())) > 1
    assert short.unique_consecutive().tolist() == [0, 1, 2]
    assert single.tolist() == [0] * 10
    assert torch.equal(sampled["audio"].values, -sampled["rgb"].values)


def test_multi_hot_takes_empty_and_repeated_labels():
    hot = MultiHot(3)({"labels": Ragged.from_list([[2, 0, 2], [], [1]])})["labels"]
    assert hot.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert MultiHot(2)({"labels": Ragged.from_list([[]])})["labels"].tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dequantize(minimum=2, maximum=2), "minimum < maximum"),
        (lambda: Dequantize("x")({"x": torch.zeros(1)}), "dequantized already"),
        (lambda: Dequantize()({"x": torch.zeros(1)}), "no field 'rgb'"),
        (lambda: MultiHot(3)({"labels": Ragged.from_list([[0], [-1]])}), "class -1; expected 0 to 2"),
        (lambda: MultiHot(3)({"labels": Ragged.from_list([[3], [0]])}), "class 3"),
        (lambda: MultiHot(3)({"labels": Ragged.from_list([[0.5]])}), "whole class numbers"),
        (lambda: SampleSegments(0), "at least 1"),
        (lambda: SampleSegments(2)({"rgb": frames([2]), "audio": frames([3])}, None), "same lengths"),
        (lambda: SampleSegments(2, "rgb")({"rgb": frames([2, 0])}, None), "empty sequence"),
        (lambda: SampleSegments(2, "rgb")({"rgb": torch.zeros(1, 2)}, None), "before any padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("keep", [lambda x: x[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_a_buffer_is_used_again_only_when_nothing_refers_to_it(keep):
    def address():
        return recycled_empty((3 << 20,), torch.int16).data_ptr()

    buffer = recycled_empty((3 << 20,), torch.int16)
    first, kept = buffer.data_ptr(), keep(buffer)
    del buffer
    assert address() != first
    del kept
    assert address() == first


@pytest.mark.gpu
def test_the_gpu_decodes_as_the_cpu_does_without_waiting():
    host = {"rgb": frames([3, 9], 1024), "audio": frames([3, 9], 128), "labels": Ragged.from_list([[1], [0, 2]])}
    dequantize, moved = Dequantize(pad=True).sized_for(host), {name: host[name].to("cuda") for name in host}
    torch.cuda.set_sync_debug_mode("error")
    try:
        decoded = dequantize(MultiHot(4)(moved))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(decoded, dequantize(MultiHot(4)(host)), rtol=0, atol=1e-6, check_device=False)
    assert decoded["rgb"][0, 3:].eq(0).all()

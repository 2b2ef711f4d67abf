"""The Fuel transformers' recorded results, one test a case of speech.json.

An adapter builds our batch from a case's sources, and returns what we give beside what is expected. Where the original
crashes or damages data, it derives the corrected result from the recorded one.
"""

import json

import numpy as np
import pytest
import torch

from batchwell import Ragged
from batchwell.datamodules.speech.frame_floor import FrameFloor
from batchwell.transforms import (
    Compose,
    ConvReshape,
    FrameLabels,
    InputsAndTargets,
    Normalize,
    Pad,
    PadAlignment,
    Reshape,
    SortByLength,
    StripBoundaries,
    Subsample,
    Transpose,
    UniformAlignment,
    WindowFeatures,
)
from tests.support.helpers import GOLDEN

CASES = json.loads((GOLDEN / "speech.json").read_text())
NUM_PHONES = 61
ERRORS = {"ValueError": ValueError, "TypeError": TypeError}
FUEL_WINDOW = {"order": "center_first", "wrap": True}


def tensors(sources):
    return {name: torch.tensor(values) for name, values in sources.items()}


def ragged(sources):
    """Sources of examples as Ragged, and sources of one number an example as tensors."""
    return {
        name: Ragged.from_list(values) if isinstance(values[0], list) else torch.tensor(values)
        for name, values in sources.items()
    }


def plain(value):
    if isinstance(value, Ragged):
        return plain(value.to_list())
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def pack(lengths, max_frames, pools):
    plan = FrameFloor(np.array(lengths), max_frames).pack(pools)
    return [plan.batch(number) for number in range(plan.num_batches)]


def maximum_frame_cache(params, sources, output):
    lengths = np.concatenate(sources["pools"])
    pools = np.split(np.arange(len(lengths)), np.cumsum([len(pool) for pool in sources["pools"]])[:-1])
    batches = pack(lengths, params["max_frames"], pools)
    padded = [len(batch) * lengths[batch].max() for batch in batches]
    return {"batch_sizes": [*map(len, batches)], "batches": batches, "padded_frames": padded}, output


def transpose(params, sources, output):
    found = Transpose(dict(zip(sources, params["axes_list"], strict=False)))(tensors(sources))
    return found, {**sources, **output}  # corrected: sources without a permutation stay


def add_uniform_alignment_mask(params, sources, output):
    step = UniformAlignment("unlabelled", features="x", labels="y")
    batch = {name: value.transpose(0, 1) for name, value in tensors(sources).items()}
    found = step(batch)
    if output == {"error": "ZeroDivisionError"}:
        # Corrected: an utterance without labels has no aligned frame, and the others are aligned as without it.
        labelled = batch["y_mask"].any(1)
        expected = torch.zeros_like(found["alignment"])
        expected[labelled] = step({name: value[labelled] for name, value in batch.items()})["alignment"]
        return found["alignment"], expected
    alignment = found.pop("alignment").permute(2, 0, 1)
    return {**{name: value.transpose(0, 1) for name, value in found.items()}, "alignment": alignment}, output


def alignment_padding(params, sources, output):
    name = params["alignment_source"]
    matrices = sources[name]
    batch = {
        **tensors({source: sources[source] for source in ("phonemes", "phonemes_mask")}),
        "features": Ragged.from_list([[0.0] * len(matrix) for matrix in matrices]),
        "alignment": matrices,
    }
    found = Compose([PadAlignment(), FrameLabels("second_label"), Pad(fill={"frame_labels": 0})])(batch)
    if output == {"error": "ValueError"}:
        # Corrected: a frame without a label is marked to be ignored.
        unlabelled = [[t > 0 and not any(row) for t, row in enumerate(matrix)] for matrix in matrices]
        assert any(map(any, unlabelled))
        return Ragged.from_padded(found["frame_labels"] == -100, found["frame_labels_mask"]), unlabelled
    renamed = {"phonemes": found["frame_labels"], "phonemes_mask": found["frame_labels_mask"]}
    return {**renamed, name: found["alignment"].transpose(0, 1)}, output


def reshape(params, sources, output):
    return Reshape(params["data_source"], params["shape_source"])(ragged(sources)), output


def as_conv_sources(batch, name="features"):
    return {
        name: batch[name],
        f"{name}_mask": batch[f"{name}_lengths"][:, None],
        "phonemes": batch["phonemes"],
        "phonemes_mask": batch["phonemes_lengths"][:, None],
    }


def correct_conv_sources(output, batch_size):
    """Without the twin of a batch of one, and without the labels' spare column."""
    for values in output.values():
        assert values[batch_size:] in ([], values[:1])
    assert not any(labels[-1] for labels in output["phonemes"])
    corrected = {name: values[:batch_size] for name, values in output.items()}
    return {**corrected, "phonemes": [labels[:-1] for labels in corrected["phonemes"]]}


def conv_reshape(params, sources, output):
    name, given = params["data_source"], tensors(sources)
    batch = {source: Ragged.from_padded(given[source], given[f"{source}_mask"].T > 0) for source in (name, "phonemes")}
    found = Compose([Pad(), ConvReshape(params["quaternion"], field=name), StripBoundaries(NUM_PHONES)])(batch)
    return as_conv_sources(found, name), correct_conv_sources(output, len(sources[name]))


def dict_rep(params, sources, output):
    inputs, targets = InputsAndTargets()(tensors(sources))
    # Corrected: one dummy target an example, also beside a time-major mask.
    expected = {**output, "targets": output["targets"][:1] * len(output["inputs"][0])}
    return {"inputs": inputs, "targets": targets}, expected


def subsample(params, sources, output):
    name, step, batch = params["source"], params["step"], tensors(sources)
    if any(value.ndim == 1 for value in batch.values()):
        # A source of one value an example shows the batch to be batch-major. Corrected: frames go, and no utterance.
        assert output[name] == sources[name][::step]
        return Subsample(step, field=name)(batch), {**output, name: [frames[::step] for frames in sources[name]]}
    found = Subsample(step, field=name)({source: value.transpose(0, 1) for source, value in batch.items()})
    expected = dict(output)
    if f"{name}_mask" in output:  # corrected: the mask keeps in step
        expected[f"{name}_mask"] = output[f"{name}_mask"][::step]
    return {source: value.transpose(0, 1) for source, value in found.items()}, expected


def window_features(params, sources, output):
    return WindowFeatures(params["window_size"], field=params["source"], **FUEL_WINDOW)(ragged(sources)), output


def normalize(params, sources, output):
    name = params["over"]
    step = Normalize(params["means"], params["stds"], field=name)
    found = step(ragged(sources))
    if len({len(frames) for frames in sources[name]}) > 1:
        return found, output
    # The source may be padded, with frames of zeros. Corrected: marked as padding, they stay zero.
    padded = torch.tensor(sources[name])
    mask = padded.any(-1).flip(1).cumsum(1).flip(1) > 0
    masked = step({name: padded, f"{name}_mask": mask})[name]
    return [found, masked], [output, torch.tensor(output[name]) * mask[..., None]]


def sort_by_length(params, sources, output):
    return SortByLength(params["source"])(ragged(sources)), output


def batches_of_pool(params, sources, *steps):
    pool = Compose([Reshape(), Normalize(params["means"], params["stds"]), *steps, SortByLength()])(ragged(sources))
    lengths = pool["features"].lengths
    batches = pack(lengths.tolist(), params["max_frames"], [np.arange(len(lengths))])
    return [{name: value.select(rows) for name, value in pool.items()} for rows in batches]


def pipeline_conv(params, sources, output):
    to_channels = [
        ConvReshape(params["quaternion"]),
        StripBoundaries(NUM_PHONES),
        Transpose({"features": [0, 2, 3, 1]}),
    ]
    batches = batches_of_pool(params, sources)
    found = [as_conv_sources(Compose([Pad(), *to_channels])(batch)) for batch in batches]
    sizes = [batch["features"].batch_size for batch in batches]
    return found, [correct_conv_sources(recorded, size) for recorded, size in zip(output, sizes, strict=True)]


def pipeline_rnn(params, sources, output):
    axes = {"features": [1, 0, 2], "features_mask": [1, 0], "phonemes": [1, 0], "phonemes_mask": [1, 0]}
    finish = Compose([Pad(), Subsample(params["step"]), Transpose(axes)])
    batches = batches_of_pool(params, sources, WindowFeatures(params["window_size"], **FUEL_WINDOW))
    return [{name: finish(batch)[name] for name in axes} for batch in batches], output


ADAPTERS = {
    "MaximumFrameCache": maximum_frame_cache,
    "Transpose": transpose,
    "AddUniformAlignmentMask": add_uniform_alignment_mask,
    "AlignmentPadding": alignment_padding,
    "Reshape": reshape,
    "ConvReshape": conv_reshape,
    "DictRep": dict_rep,
    "Subsample": subsample,
    "WindowFeatures": window_features,
    "Normalize": normalize,
    "SortByLegth": sort_by_length,
    "pipeline_conv": pipeline_conv,
    "pipeline_rnn": pipeline_rnn,
}
CRASHES_CORRECTED = (add_uniform_alignment_mask, alignment_padding)


@pytest.mark.parametrize("case", CASES, ids=[f"{number}-{case['op']}" for number, case in enumerate(CASES)])
def test_case(case):
    adapter, arguments = ADAPTERS[case["op"]], (case["params"], case["input"], case["output"])
    if "error" in case["output"] and adapter not in CRASHES_CORRECTED:
        with pytest.raises(ERRORS[case["output"]["error"]], match="'features'"):
            adapter(*arguments)
    else:
        found, expected = adapter(*arguments)
        assert plain(found) == plain(expected)

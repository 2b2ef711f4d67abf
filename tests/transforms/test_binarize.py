import numpy as np
import pytest
import torch
from scipy.stats import chi2

from batchwell.transforms import Binarize, Noise

LEVELS = torch.arange(256, dtype=torch.uint8)


def binarize(images, mode="dynamic", key=()):
    return Binarize(mode)({"image": images}, Noise(torch.arange(len(images)), key))["image"]


@pytest.mark.parametrize(
    "grey", [LEVELS, torch.linspace(0, 1, 101), torch.linspace(0, 0.004, 21)], ids=["bytes", "floats", "faint"]
)
def test_a_pixel_is_on_with_its_grey_value_as_the_probability(grey):
    count = 40_000
    share = binarize(grey.expand(count, -1)).double().mean(dim=0)
    chance = grey.double() / (255 if grey.dtype == torch.uint8 else 1)
    is_certain = (chance == 0) | (chance == 1)
    assert torch.equal(share[is_certain], chance[is_certain])
    errors = ((share - chance) / (chance * (1 - chance) / count).sqrt())[~is_certain]
    assert 1e-4 < chi2.cdf(errors.square().sum(), len(errors)) < 1 - 1e-4
    assert abs(errors.mean()) * len(errors) ** 0.5 < 4


def test_pixels_examples_and_epochs_are_uncorrelated():
    images = torch.full((20_000, 64), 128, dtype=torch.uint8)
    first, second = binarize(images, key=(0,)), binarize(images, key=(1,))
    correlations = torch.corrcoef(torch.cat([first, second, first.roll(1, 0)], dim=1).T).fill_diagonal_(0)
    assert correlations.abs().max() < 5 / len(images) ** 0.5
    assert correlations.std() == pytest.approx(len(images) ** -0.5, rel=0.05)


def test_bytes_and_their_floats_give_the_same_pixels():
    images = LEVELS.repeat(50, 3)
    for mode in ("dynamic", "threshold", "none"):
        assert torch.equal(binarize(images, mode), binarize(images / 255, mode))


def test_threshold_and_none():
    assert binarize(LEVELS[None], "threshold")[0].tolist() == [0] * 128 + [1] * 128
    np.testing.assert_allclose(binarize(LEVELS[None], "none")[0], np.arange(256) / 255, rtol=1e-6)


@pytest.mark.parametrize("value", [-0.5, 2.0, torch.nan])
def test_values_that_are_no_probabilities_are_refused(value):
    with pytest.raises(ValueError, match=r"grey values in \[0, 1\]"):
        binarize(torch.tensor([[0.5, value]]))

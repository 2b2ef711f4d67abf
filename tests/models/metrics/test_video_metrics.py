import pytest
import torch

from batchwell.models.metrics import YouTube8MMetrics


def scored(scores, labels, batch_size=1000, **options):
    metrics = YouTube8MMetrics(scores.shape[1], **options).to(scores.device)
    for part in zip(scores.split(batch_size), labels.split(batch_size), strict=True):
        metrics.update(*part)
    return {name: float(value) for name, value in metrics.compute().items()}


def tied_case():
    labels = (torch.rand(101, 40) < 0.1).float()
    return ((torch.rand(101, 40) + 0.4 * labels) * 5).round() / 7, labels


def test_tied_scores_give_one_result_in_any_order_and_batch_size():
    scores, labels = tied_case()
    order = torch.randperm(101)
    assert scored(scores, labels) == scored(scores[order], labels[order], 7)


def test_a_tie_shares_the_precision_at_its_end():
    scores, labels = torch.tensor([[0.9, 0.5, 0.5, 0.5]]), torch.tensor([[1, 1, 0, 0]])
    assert scored(scores, labels)["gap"] == pytest.approx((1 / 1 + 2 / 4) / 2)


def test_merged_states_equal_one_pass():
    scores, labels = tied_case()
    first, second = YouTube8MMetrics(40), YouTube8MMetrics(40)
    first.update(scores[:30], labels[:30])
    second.update(scores[30:], labels[30:])
    first.merge_state(second)
    assert {name: float(value) for name, value in first.compute().items()} == scored(scores, labels)


def test_only_the_top_twenty_are_kept_and_compute_leaves_them_alone():
    metrics, labels = YouTube8MMetrics(), (torch.rand(10, 3862) < 0.01).float()
    metrics.update(torch.rand(10, 3862), labels)
    (kept,) = metrics.kept
    before = kept.clone()
    metrics.compute()
    assert kept.untyped_storage().nbytes() == 10 * 20 * 8
    assert torch.equal(kept, before)


def test_wrong_input_is_refused():
    with pytest.raises(ValueError, match=r"expected both \[B, 3\]"):
        YouTube8MMetrics(3).update(torch.rand(2, 4), torch.zeros(2, 4))
    with pytest.raises(ValueError, match="NaN"):
        YouTube8MMetrics(2).update(torch.tensor([[0.5, torch.nan]]), torch.zeros(1, 2))


@pytest.mark.gpu
def test_the_gpu_scores_as_the_cpu_does():
    scores, labels = tied_case()
    assert scored(scores.cuda(), labels.cuda(), 7) == scored(scores, labels)

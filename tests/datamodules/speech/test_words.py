"""Characters and words: their symbols, their error rates and the report of errors."""

import json
import re
from pathlib import Path

import jiwer
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from batchwell import Ragged
from batchwell.cli import main
from batchwell.datamodules import SpeechDataModule, TIMITDataModule
from batchwell.models import SpeechCTC
from batchwell.models.metrics import ErrorRate
from batchwell.models.speech import ctc as speech_ctc
from batchwell.scores.error_report import Comparison, error_report
from batchwell.spelling import normalize_text
from tests.support.helpers import QUIET, quiet_trainer, read_json_lines, ready, write_json_lines
from tests.support.speech_files import random_batch, write_speech

TRAIN = ["ab a", "b", "ba ab", "a a"]
TEST = ["ab  a", "abc b", "x y", "a", "b ab ba"]


def random_sentences(rng, count):
    return [" ".join(rng.choice(["a", "ab", "ba", "é", "cab"], rng.integers(1, 9))) for _ in range(count)]


class Scripted(SpeechCTC):
    """Says the same symbols whatever it hears."""

    says = ()

    def decode(self, logits):
        return [[self.phones.index(symbol) for symbol in self.says]] * logits.batch_size


@pytest.mark.parametrize(
    ("text", "verbatim", "basic"),
    [
        (" Cafe\u0301,\tit\u2019s\xa0'OK'! ", "Café, it\u2019s 'OK'!", "café it's ok"),
        ("cafe\u0301's 3.5", "café's 3.5", "café's 3 5"),
        ("well-known «हिन्दी»।", "well-known «हिन्दी»।", "well known हिन्दी"),
    ],
)
def test_text_normalization(text, verbatim, basic):
    assert (normalize_text(text, "verbatim"), normalize_text(text, "basic")) == (verbatim, basic)


def test_error_rates_are_jiwers_in_any_batches():
    rng = np.random.default_rng(0)
    said, truth = ["", *random_sentences(rng, 59)], random_sentences(rng, 60)
    words, characters = ErrorRate(), ErrorRate()
    for start in range(7):
        characters.update(said[start::7], truth[start::7])
        words.update(*([text.split() for text in texts[start::7]] for texts in (said, truth)))
    assert words.compute().item() == pytest.approx(jiwer.wer(truth, said))
    assert characters.compute().item() == pytest.approx(jiwer.cer(truth, said))


def test_the_interval_is_a_bootstrap_over_utterances_in_any_order():
    rng = np.random.default_rng(0)
    said, truth = random_sentences(rng, 80), random_sentences(rng, 80)
    forwards, backwards = ErrorRate(), ErrorRate()
    forwards.update(said, truth)
    backwards.update(said[::-1], truth[::-1])
    lengths = np.array([len(text) for text in truth])
    errors = np.array([jiwer.cer(*pair) for pair in zip(truth, said, strict=True)]) * lengths
    draws = rng.integers(80, size=(20_000, 80))
    expected = np.quantile(errors[draws].sum(1) / lengths[draws].sum(1), [0.025, 0.975])
    assert forwards.interval() == backwards.interval() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("units", "symbols", "says"),
    [("characters", [" ", "a", "b"], " ab  b "), ("words", ["a", "ab", "b", "ba"], ["ab", "b"])],
)
def test_unseen_symbols_count_as_errors(units, symbols, says, caplog):
    data = SpeechDataModule(write_speech(TRAIN), test=write_speech(TEST, "test", seed=1), units=units, batch_size=2)
    model = Scripted(hidden_size=4, num_layers=1)
    model.says = says
    (scores,) = quiet_trainer().test(model, data, verbose=False)
    truth = [" ".join(text.split()) for text in TEST]
    assert scores["test/wer"] == pytest.approx(jiwer.wer(truth, ["ab b"] * 5))
    assert scores["test/cer"] == pytest.approx(jiwer.cer(truth, ["ab b"] * 5))
    assert (data.symbols, model.monitor) == (symbols, ("val/wer", "min"))
    assert "3 symbol(s) that training never saw" in caplog.text
    assert all(0 <= label < len(symbols) for example in data.test_dataset for label in example["phonemes"])


def test_an_unseen_phone_counts_as_an_error():
    data = SpeechDataModule(write_speech(["a b"]), test=write_speech(["a x b", "a b"], "test", seed=1))
    model = Scripted(hidden_size=4, num_layers=1)
    model.says = "ab"
    assert quiet_trainer().test(model, data, verbose=False)[0]["test/per"] == pytest.approx(1 / 5)


def test_the_phones_beside_an_unseen_one_are_still_folded(corpus):
    model = Scripted(hidden_size=4, num_layers=1, spec=ready(TIMITDataModule(corpus)).spec)
    model.says = ["ao", "ix", "cl", "zh"]
    data = SpeechDataModule(test=write_speech(["ao ix cl zh", "aa ix cl zh xx"]))
    assert quiet_trainer().test(model, data, verbose=False)[0]["test/per"] == pytest.approx(1 / 9)


@pytest.mark.parametrize("text", ["_", None, 7, ""])
def test_predict_passes_over_the_text(text, caplog):
    data = SpeechDataModule(write_speech(TRAIN), predict=write_speech([text], "new"), units="words")
    model = Scripted(hidden_size=4, num_layers=1)
    model.says = ["b", "a"]
    assert quiet_trainer().predict(model, data) == [{"text": ["b a"]}]
    assert not caplog.text


@pytest.mark.parametrize("options", [{"units": "words"}, {"units": "characters", "text_normalization": "basic"}])
def test_a_model_refuses_other_text_options(options):
    entries = write_speech(TRAIN)
    model = SpeechCTC(spec=ready(SpeechDataModule(entries, units="characters")).spec)
    with pytest.raises(ValueError, match=r"other data: (units was characters|text_normalization was verbatim)"):
        quiet_trainer().test(model, SpeechDataModule(test=entries, **options))


def test_the_report():
    comparisons = [
        Comparison("one\n", "s1", ["go", "to", "東京", "now"], ["go", "東京", "wow"]),
        Comparison("two", "s2", ["now"], ["wow", "then"]),
        Comparison("three", "s1", [], []),
    ]
    assert "\n".join(error_report(comparisons)) == REPORT


REPORT = """
Totals
utterances  tokens  substitutions  deletions  insertions  error rate
3           5       2              1          1           80.00%

Speakers
speaker  utterances  tokens  substitutions  deletions  insertions  error rate
s1       2           4       1              1          0           50.00%
s2       1           1       1              0          1           200.00%

Commonest substitutions
count  reference  hypothesis
1      now        then
1      now        wow

Commonest deletions
count  reference  hypothesis
1      to         *

Commonest insertions
count  reference  hypothesis
1      *          wow

Alignments (S: substitution, D: deletion, I: insertion, *: nothing)

one\\n: 4 tokens, 1 S, 1 D, 0 I
REF:  go  to  東京  now
HYP:  go  *   東京  wow
          D         S

two: 1 tokens, 1 S, 0 D, 1 I
REF:  *    now
HYP:  wow  then
      I    S

three: 0 tokens, 0 S, 0 D, 0 I
REF:
HYP:"""


def test_the_command_line_scores_reports_and_predicts_alike():
    train = write_json_lines(Path("train.jsonl"), write_speech(TRAIN))
    test = write_json_lines(Path("test.jsonl"), write_speech(TEST, "test", seed=1))
    data = [f"--data.train=[{train}]", f"--data.val={test}", f"--data.test={test}", "--data.units=characters"]
    small = ["--model.hidden_size=8", "--model.num_layers=1", "--trainer.max_epochs=1", "--data.batch_size=2"]
    main(["fit", "--model=SpeechCTC", "--data=SpeechDataModule", *data, *small, *QUIET])
    main(["test", "--ckpt_path=best"])
    main(["predict"])
    run = Path("runs/default")
    said = [row["text"] for row in read_json_lines(run / "predictions.jsonl")]
    results, report = json.loads((run / "results.json").read_text()), (run / "errors.txt").read_text()
    scores = results["metrics"]
    assert scores["test/wer"] == pytest.approx(jiwer.wer(TEST, said))
    assert scores["test/cer_ci_low"] < scores["test/cer"] < scores["test/cer_ci_high"]
    assert (results["protocol"]["units"], results["protocol"]["text_normalization"]) == ("characters", "verbatim")
    assert re.search(rf"\n5 +10 .* {scores['test/wer']:.2%}\n\nSpeakers\n.*\ns0 +2 +3 ", report)
    main(["test", "--trainer.limit_test_batches=1"])
    assert (run / "errors.txt").read_text() == report
    assert "part of the test split" in (run / "errors.trial.txt").read_text()


SPEC = {"fields": {"features": {"shape": [None, 6]}, "phonemes": {}}, "phones": list("abcde")}


@pytest.mark.filterwarnings("ignore:Utterance")
def test_utterances_too_short_for_ctc_leave_the_loss_as_it_is():
    model, batch = SpeechCTC(spec=SPEC, hidden_size=4, dropout=0), random_batch(frames=(9, 2, 1), labels=(3, 3, 4))
    alone, impossible = (
        {name: batch[name].select(rows) for name in ("features", "phonemes")} for rows in ([0], [1, 2])
    )
    torch.testing.assert_close(model.loss(batch), model.loss(alone))
    model.loss(impossible).backward()
    assert not any(weights.grad.any() for weights in model.parameters())
    (scores,) = quiet_trainer().test(model, DataLoader([batch, impossible], None), verbose=False)
    assert scores["test/loss"] == pytest.approx(model.loss(alone).item())
    assert np.isnan(quiet_trainer().test(model, DataLoader([impossible], None), verbose=False)[0]["test/loss"])


def test_a_lattice_past_the_limit_is_left_out_of_a_scored_loss(monkeypatch):
    monkeypatch.setattr(speech_ctc, "MAX_SCORED_LATTICE", 50)
    model, logits = SpeechCTC(spec=SPEC).eval(), Ragged.from_list([torch.randn(4, 6), torch.randn(20, 6)])
    with pytest.warns(UserWarning, match="Utterance 1 is left out of the loss, which would take too much memory"):
        assert len(model.losses(logits, {"phonemes": Ragged.from_list([[0], [1]])})) == 1


@pytest.mark.filterwarnings("ignore:.*longer than max_frames")
def test_an_utterance_past_the_limit_is_refused_unless_the_budget_holds_it(monkeypatch):
    monkeypatch.setattr("batchwell.models.speech.acoustic.MAX_TRAINING_FRAMES", 40)
    monkeypatch.setattr("batchwell.models.speech.acoustic.MAX_SCORING_FRAMES", 49)
    entries = write_speech(["a"], lengths=[8240])
    with pytest.raises(ValueError, match=r"predict split has an utterance of 50 frames.*at most 49 "):
        quiet_trainer().predict(SpeechCTC(hidden_size=4), SpeechDataModule(entries, predict=entries, max_frames=45))
    with pytest.raises(ValueError, match=r"train split has an utterance of 50 frames.*at most 45 .*max_seconds"):
        quiet_trainer(max_epochs=1).fit(SpeechCTC(hidden_size=4), SpeechDataModule(entries, max_frames=45))
    (trainer := quiet_trainer(max_epochs=1)).fit(SpeechCTC(hidden_size=4), SpeechDataModule(entries, max_frames=50))
    assert trainer.global_step == 1

import csv
import sys
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback
from matplotlib.figure import Figure
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from batchwell.cli import main
from tests.support.commands import FIT, RUN, refusal, results

pytestmark = pytest.mark.usefixtures("mnist")

JOB = [*FIT, "--trainer.max_epochs=4", "--trainer.log_every_n_steps=1", "--ckpt_path=last"]


class FailsAtStepSix(Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 6:
            raise MemoryError


def events(run):
    return EventAccumulator(str(Path(run, "tensorboard"))).Reload()


def curves(run):
    logged = events(run)
    return {tag: [(each.step, each.value) for each in logged.Scalars(tag)] for tag in logged.Tags()["scalars"]}


def test_one_flag_sends_curves_protocol_and_pictures_to_tensorboard():
    main([*JOB, "--tensorboard"])
    main(["test"])
    logged, found = events(RUN), curves(RUN)
    assert b"training/total_batch_size" in logged.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert "total_batch_size: 20" in (RUN / "tensorboard/hparams.yaml").read_text()
    assert [step for step, _ in found["train/loss"]] == list(range(8))
    for name in ("val/nll", "test/nll", "test/active_units"):
        assert found[name][-1][1] == pytest.approx(results()["metrics"][name])
    assert set(logged.Tags()["images"]) == {f"pictures/{name}" for name in ("samples", "reconstructions", "curves")}
    assert (
        b'"test_importance_samples": 10' in logged.Tensors("protocol/test/text_summary")[0].tensor_proto.string_val[0]
    )


def test_a_resumed_run_continues_the_same_curves(monkeypatch):
    drawn, save = [], Figure.savefig

    def note_curves(figure, *args, **options):
        drawn.append({axes.get_title(): dict(axes.lines[0].get_xydata().tolist()) for axes in figure.axes})
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", note_curves)
    main([*JOB, "--tensorboard", "--trainer.default_root_dir=whole"])
    with pytest.raises(MemoryError):
        main([*JOB, "--tensorboard", f"--trainer.callbacks+={__name__}.FailsAtStepSix"])
    main([*JOB, "--trainer.callbacks=[]"])
    assert curves(RUN) == curves("whole")
    whole, resumed = drawn
    assert resumed == whole
    assert list(resumed["val/nll"]) == [1, 3, 5, 7]


def test_another_logger_gets_the_same_scalars_and_hyperparameters():
    def logged(folder):
        with (folder / "version_0/metrics.csv").open() as file:
            return list(csv.DictReader(file)), yaml.full_load((folder / "version_0/hparams.yaml").read_text())

    main([*JOB, "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=own"])
    rows, settings = logged(Path("own/lightning_logs"))
    assert (rows, settings) == logged(RUN / "logs")
    assert (len(rows), settings["k"], settings["training"]["total_batch_size"]) == (12, 5, 20)


@pytest.mark.parametrize("has_plot", [True, False])
def test_the_plot_extra_adds_a_picture_of_the_curves(monkeypatch, has_plot):
    if not has_plot:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    main(JOB)
    assert [imread(path).shape for path in RUN.glob("pictures/curves.png")] == [(300, 800, 4)] * has_plot


def test_a_missing_tensorboard_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "batchwell[tensorboard]" in refusal(capsys, *JOB, "--tensorboard")

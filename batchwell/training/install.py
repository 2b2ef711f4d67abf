"""Adding the callbacks that every run needs."""

from lightning.pytorch import Callback, Trainer

from batchwell.training.record import TrainingRecorder
from batchwell.training.resume_settings import ResumeSettings


def put_first(trainer: Trainer, *callbacks: Callback) -> None:
    """Puts callbacks ahead of the Trainer's own, in place of any earlier ones of their kinds."""
    kinds = {type(callback) for callback in callbacks}
    others = [each for each in trainer.callbacks if type(each) not in kinds]  # type: ignore[attr-defined]
    trainer.callbacks = [*callbacks, *others]  # type: ignore[attr-defined]


def track_training(trainer: Trainer) -> None:
    """Has the Trainer record its training, and honour the settings of a resume. Call it in a `setup` hook."""
    put_first(trainer, TrainingRecorder(), ResumeSettings(trainer))

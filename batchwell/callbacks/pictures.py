"""Pictures of what a generative model has learnt."""

from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from batchwell.batch.image_grid import image_grid
from batchwell.callbacks.logs import log_picture
from batchwell.runs.outputs import note_output, optional_output
from batchwell.saving.whole_files import write_whole

_COLUMNS = 10


class PictureWriter(Callback):
    """Writes `pictures/samples.png` and `pictures/reconstructions.png` after training and after testing.

    It acts on models that have `sample` and `reconstruct`. Each row of images stands above its reconstructions.
    """

    def __init__(self) -> None:
        self._images: Tensor | None = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._images is None:
            self._images = _images_to_draw(pl_module, batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        images, self._images = self._images, None
        if images is not None and trainer.is_global_zero:
            _draw(trainer, pl_module, images)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that was killed after its last checkpoint resumes with no batch left to train on.
        loader = trainer.train_dataloader
        if not (trainer.is_global_zero and _can_draw(pl_module) and trainer.ckpt_path and loader is not None):
            return
        if _is_outdated(Path(trainer.default_root_dir, "pictures", "reconstructions.png"), Path(trainer.ckpt_path)):
            images = _images_to_draw(pl_module, move_data_to_device(next(iter(loader)), pl_module.device))
            if images is not None:
                _draw(trainer, pl_module, images)

    on_test_batch_start = on_train_batch_start
    on_test_end = on_train_end


def _draw(trainer: Trainer, model: Any, images: Tensor) -> None:
    from torchvision.utils import save_image

    columns = min(_COLUMNS, len(images))
    images = images[: len(images) - len(images) % columns]
    with torch.no_grad():
        rows = [each.float().unflatten(0, (-1, columns)) for each in (images, model.reconstruct(images))]
        grids = {
            "samples": image_grid(model.sample(_COLUMNS**2, torch.Generator().manual_seed(0)), _COLUMNS),
            "reconstructions": image_grid(torch.stack(rows, dim=1).flatten(0, 2), columns),
        }
    folder = Path(trainer.default_root_dir, "pictures")
    with optional_output("pictures"):
        for name, grid in grids.items():
            with write_whole(path := folder / f"{name}.png") as partial:
                save_image(grid.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2), partial)
            note_output(path, trainer.default_root_dir)
            log_picture(trainer, path)
        trainer.print(f"Pictures of samples and reconstructions are in {folder}")


def _images_to_draw(model: LightningModule, batch: Any) -> Tensor | None:
    has_images = isinstance(batch, dict) and "image" in batch
    return batch["image"][: 5 * _COLUMNS] if has_images and _can_draw(model) else None


def _is_outdated(picture: Path, checkpoint: Path) -> bool:
    return not picture.exists() or (checkpoint.exists() and picture.stat().st_mtime < checkpoint.stat().st_mtime)


def _can_draw(model: LightningModule) -> bool:
    return getattr(model, "can_draw", hasattr(model, "sample") and hasattr(model, "reconstruct"))

"""Warning of examples that are both trained on and scored."""

import logging
from contextlib import suppress
from typing import Any

import numpy as np

from batchwell.datamodules.loading.dataset import BatchDataset
from batchwell.datamodules.loading.keys import Keys

log = logging.getLogger(__name__)


def warn_of_shared_examples(datamodule: Any) -> None:
    """Compares training with validation and, if the datamodule asks for it, with the test split."""
    samples = {}
    if "val" in datamodule.datasets:
        samples["val"] = _sample(datamodule.datasets["val"])
    with suppress(OSError, TypeError, ValueError):  # a fault of that split is for `test` to report
        if datamodule.compares_test_in_fit and (test := datamodule.load_split("test")) is not None:
            samples["test"] = _sample(test)
    if all(keys is None for keys, _ in samples.values()) or (trained := datamodule.example_keys("train")) is None:
        return
    for split, (keys, size) in samples.items():
        if keys is not None and (count := np.isin(keys, trained).sum()):
            bound = "at least " if len(keys) < size or len(trained) < datamodule.split_sizes["train"] else ""
            log.warning("Training shares %s%d of the %d examples of the %s split.", bound, count, size, split)


def _sample(dataset: BatchDataset) -> tuple[Keys | None, int]:
    return dataset.sample_keys(np.arange(len(dataset))), len(dataset)

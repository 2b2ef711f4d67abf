"""The longest utterances that a speech model takes, so that it fails at once and not later for lack of memory."""

from batchwell.models.base import Spec

# The default model handles these in 3.5 GB. A greater max_frames shows that the machine has room for more.
MAX_TRAINING_FRAMES, MAX_SCORING_FRAMES = 12_000, 60_000
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


def check_longest_utterances(model_name: str, spec: Spec, stage: str) -> None:
    """Refuses data in which a split that the stage reads has too long an utterance."""
    for split in _SPLITS_OF_STAGE.get(stage, ()):
        limit = max(MAX_TRAINING_FRAMES if split == "train" else MAX_SCORING_FRAMES, spec.get("max_frames") or 0)
        if (longest := spec.get("longest_frames", {}).get(split, 0)) > limit:
            raise ValueError(
                f"The {split} split has an utterance of {longest:,} frames, and {model_name} takes at "
                f"most {limit:,} there, to bound its memory. Cut it into segments, leave it out with max_seconds "
                "or, if the machine has the memory, raise max_frames to its length."
            )

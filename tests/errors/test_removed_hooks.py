"""An override that batchwell no longer calls is refused when its class is defined."""

import pytest

from batchwell.datamodules import AN4DataModule, FuelSpeechDataModule, SpeechDataModule, TIMITDataModule
from batchwell.models import VAE


def test_a_models_removed_hook_is_refused_with_its_successor():
    class Parent(VAE):
        removed_hooks = {"old_hook": "new_hook"}  # noqa: RUF012

    with pytest.raises(TypeError, match=r"Child defines old_hook, .* Use new_hook"):

        class Child(Parent):
            def old_hook(self):
                pass


@pytest.mark.parametrize("parent", [AN4DataModule, FuelSpeechDataModule, SpeechDataModule, TIMITDataModule])
@pytest.mark.parametrize("hook", ["adopt", "describe_protocol", "locate", "source_class", "split_departures"])
def test_the_removed_hooks_of_speech_are_refused(parent, hook):
    with pytest.raises(TypeError, match=f"Child defines {hook}, which batchwell no longer calls"):
        type("Child", (parent,), {hook: lambda self: None})

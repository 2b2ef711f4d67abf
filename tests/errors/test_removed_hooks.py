"""An override that batchwell no longer calls is refused when its class is defined."""

import pytest

from batchwell.models import VAE


def test_a_models_removed_hook_is_refused_with_its_successor():
    class Parent(VAE):
        removed_hooks = {"old_hook": "new_hook"}  # noqa: RUF012

    with pytest.raises(TypeError, match=r"Child defines old_hook, .* Use new_hook"):

        class Child(Parent):
            def old_hook(self):
                pass

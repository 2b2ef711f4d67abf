"""How YouTube-8M stores a feature as a byte."""

MINIMUM, MAXIMUM = -2.0, 2.0


def scale_and_bias(minimum: float = MINIMUM, maximum: float = MAXIMUM) -> tuple[float, float]:
    """A byte stands for `byte * scale + bias`. The bias holds half a step, which puts it in the middle of its bin."""
    return (maximum - minimum) / 255, (maximum - minimum) / 512 + minimum


SCALE, BIAS = scale_and_bias()

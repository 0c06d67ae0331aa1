"""A figure is an array with a value for each fifth of a run. It is given as median and range.

Within a fifth, all steps are divided by all time, since a median of single rounds would pass over
rare, slow resets. Dividing two figures of one run pairs the rounds that met the same noise.
"""

import numpy as np

PARTS = 5


def means(rounds):
    """The figure of a quantity that was measured in each round."""
    parts = np.array_split(np.asarray(rounds, float), min(PARTS, len(rounds)))
    return np.array([part.mean() for part in parts])


def rate(result):
    """Env steps a second."""
    return means(np.multiply(result.rounds, result.seconds)) / means(result.seconds)


def ratio(result, other):
    return rate(result) / rate(other)


def detail(result, name):
    return means([each[name] for each in result.details])


def spell(figure):
    if isinstance(figure, np.ndarray):
        return "{} ({}-{})".format(*(spell(each(figure)) for each in (np.median, np.min, np.max)))
    if isinstance(figure, float):
        return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.2f}"
    return str(figure)

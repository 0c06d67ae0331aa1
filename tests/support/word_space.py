"""A space with its own way of batching: as one string.

Any spawned worker may import the module that registers it, so this one imports no torch.
"""

from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate


class Word(spaces.Text):
    pass


class Sentence(spaces.Text):
    pass


batch_space.register(Word, lambda space, n=1: Sentence(99))
create_empty_array.register(Word, lambda space, n=1, fn=None: None)
concatenate.register(Word, lambda space, items, out: " ".join(items))
iterate.register(Sentence, lambda space, items: iter(items.split()))

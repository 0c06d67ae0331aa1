"""An env that makes the stepper allocate all that it can, to give a leak every chance."""

import numpy as np

from workloads import Null


class Eventful(Null):
    """Short episodes of unequal length, and infos of new numbers, texts, arrays and dicts."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = int(self.np_random.integers(5, 50))
        return observation.copy(), {"length": self.length}

    def step(self, action):
        self.t += 1
        info = {"speed": self.t / 2, "where": f"cell {self.t}", "parts": {"t": self.t + 1000}}
        done = self.t >= self.length
        if done:
            info |= {"path": np.arange(self.t), "visited": {self.t}}
        is_odd = self.length % 2 == 1
        return self.obs.copy(), 1.0, done and is_odd, done and not is_odd, info

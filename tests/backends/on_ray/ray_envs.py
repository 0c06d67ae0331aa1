"""What the workers import. A test's own module would make each of them load Ray and pytest."""

import os

from rigs import Clock


class Located(Clock):
    def whereabouts(self):
        names = ("CUDA_VISIBLE_DEVICES", "FROM_RUNTIME_ENV", "FROM_WORKER_ENV")
        return [os.environ.get(name) for name in names]

    def maths_threads(self):
        return os.environ["OMP_NUM_THREADS"]


def balancer():
    return lambda obs: int(obs[2] > 0)

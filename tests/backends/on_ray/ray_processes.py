"""Where workers are, as the operating system sees it."""

from collections import Counter

import psutil


def actor_of(pid):
    return next(each for each in psutil.Process(pid).parents() if "ray::" in each.cmdline()[0])


def actor_sizes(envs):
    """For each node that is in use, how many workers each of its actors has."""
    by_raylet = {}
    for actor, workers in Counter(map(actor_of, envs.worker_pids)).items():
        by_raylet.setdefault(actor.ppid(), []).append(workers)
    return sorted(map(sorted, by_raylet.values()))

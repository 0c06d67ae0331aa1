"""TensorBoard event files, read with TensorBoard's own reader and its own server."""

import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder):
    """The (step, value) pairs of each tag."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def served(folder, tag, expected):
    """Each run's values of a tag on a real server, once they are as expected or time is up."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--load_fast=true"]
    command += ["--host=127.0.0.1", "--port=0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **query):
        with opener.open(f"{address}/data/plugin/{route}?{urllib.parse.urlencode(query)}") as reply:
            return json.load(reply)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address = next(filter(None, addresses))[0]
            values, deadline = None, time.monotonic() + 30
            while values != expected and time.monotonic() < deadline:
                time.sleep(0.1)
                values = {
                    run: [point[2] for point in get("scalars/scalars", run=run, tag=tag)]
                    for run, tags in get("scalars/tags").items()
                    if tag in tags
                }
            return values
        finally:
            server.terminate()

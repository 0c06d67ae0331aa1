"""TensorBoard event files, read with TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder):
    """The (step, value) pairs of each tag."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }

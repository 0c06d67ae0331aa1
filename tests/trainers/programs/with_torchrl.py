import torch

import outcomes

outcomes.shorten_episodes()
torch.manual_seed(0)

# The recipe goes here.

batches = torch.cat([batch.clone() for batch in collector], dim=1)
assert batches["next", "truncated"].any()
assert batches["next", "terminated"].any()
values = outcomes.arrays(dict(sorted(batches.flatten_keys().items())))
outcomes.save(outcomes.steps_in_fastenv(envs), values)

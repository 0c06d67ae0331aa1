import atexit

import ray

import outcomes
import ray_harness

atexit.register(ray_harness.Nodes().close)
ray.init()

# The recipe goes here.

tune.register_env("own", lambda _: env_fns[0]())
config.training(train_batch_size_per_learner=1024, num_epochs=2)
algorithm = config.build_algo()
for _ in range(2):
    algorithm.train()
(steps,) = algorithm.env_runner_group.foreach_env_runner(
    lambda runner: outcomes.steps_in_fastenv(runner.env.unwrapped), local_env_runner=False
)
outcomes.save(steps, algorithm.learner_group.get_weights())
algorithm.stop()

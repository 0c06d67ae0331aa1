import ray_harness

ray_harness.require_isolation()

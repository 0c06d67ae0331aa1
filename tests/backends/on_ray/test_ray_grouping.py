"""Which workers share an actor. The cluster has two nodes of four CPUs."""

import threading

import numpy as np
import pytest
import ray

import fastenv
from compare import assert_same
from fastenv._backends.ray import groups, resources
from fastenv._backends.ray.actors import Actor
from fastenv.remote import Ray
from ray_envs import Located
from ray_processes import actor_of, actor_sizes
from rigs import clocks, eventually, is_running, zeros


def batch(workers, cluster, **options):
    return fastenv.VectorEnv(
        clocks(workers, length=99), workers=workers, cluster=cluster, **options
    )


def has_free_cpus(count):
    return eventually(lambda: ray.available_resources().get("CPU", 0) == count)


@pytest.fixture(autouse=True)
def nothing_stays_reserved():
    Ray()._connect()
    assert has_free_cpus(8)
    yield
    assert has_free_cpus(8)


def test_a_node_gets_one_actor_and_one_message_a_step_even_beside_another_batch(monkeypatch):
    def play(envs):
        return [envs.reset(seed=0), *(envs.step(zeros(envs) + 1) for _ in range(3))]

    calls, submit = [], Actor.submit
    with batch(3, Ray(spread=False)) as first, batch(5, Ray()) as second, batch(5, None) as local:
        assert actor_sizes(first) == [[3]]
        assert actor_sizes(second) == [[1], [4]]
        assert has_free_cpus(0)
        assert_same(play(second), play(local))
        monkeypatch.setattr(Actor, "submit", lambda *call: calls.append(call[1]) or submit(*call))
        second.step(zeros(second))
        assert calls == ["exchange", "exchange"]


@pytest.mark.parametrize(
    ("cluster", "workers", "sizes"),
    [
        (Ray(num_cpus=0), 4, [[2], [2]]),
        (Ray(num_cpus=4 / 3), 6, [[3], [3]]),
        (Ray(resources={"second": 1}), 2, [[1, 1]]),
        (Ray(num_gpus=0.5), 4, [[1, 1, 1, 1]]),
    ],
)
def test_what_workers_reserve_decides_whether_they_share(cluster, workers, sizes):
    with batch(workers, cluster) as envs:
        assert actor_sizes(envs) == sizes


@pytest.mark.parametrize(
    ("cluster", "sizes"),
    [(Ray(num_cpus=0, spread=False), [1, 2]), (Ray(workers_per_actor=1), [1] * 3)],
)
def test_an_actor_takes_only_so_many(cluster, sizes, monkeypatch):
    monkeypatch.setattr(groups, "MOST_PER_ACTOR", 2)
    with batch(3, cluster) as envs:
        assert sorted(size for node in actor_sizes(envs) for size in node) == sizes


def test_a_batch_spreads_onto_the_cpus_of_one_that_has_just_closed():
    with batch(2, Ray(num_cpus=2, spread=False)):
        assert has_free_cpus(4)
    with batch(2, Ray()) as envs:
        assert actor_sizes(envs) == [[1], [1]]


def test_a_nodes_own_number_of_maths_threads_holds(nodes):
    with nodes.third(OMP_NUM_THREADS="2"):
        cluster = Ray(resources={"third": 1}, workers_per_actor=2)
        with fastenv.VectorEnv([Located] * 2, workers=2, cluster=cluster) as envs:
            assert envs.call("maths_threads") == ("2", "2")


def test_on_a_busy_cluster_workers_wait_for_their_cpus_and_still_share():
    with batch(1, Ray(num_cpus=4)) as first:
        with pytest.raises(fastenv.WorkerError, match=r"no room .* start_timeout=0\.2"):
            batch(3, Ray(num_cpus=2, start_timeout=0.2))
        closing = threading.Timer(0.5, first.close)
        closing.start()
        with batch(3, Ray(num_cpus=2)) as envs:
            assert actor_sizes(envs) == [[1], [2]]
        closing.join()


def test_ctrl_c_while_ray_places_the_workers_leaves_nothing_reserved(monkeypatch):
    def interrupt(_):
        monkeypatch.undo()  # It is pressed once.
        raise KeyboardInterrupt

    for _ in range(5):
        monkeypatch.setattr(resources, "polling", interrupt)
        pytest.raises(KeyboardInterrupt, batch, 8, Ray())


def test_the_workers_of_a_lost_node_come_back_together(nodes, caplog):
    with batch(4, Ray(), on_failure="restart") as envs:
        envs.reset()
        before = envs.step(zeros(envs))[0]
        pids = envs.worker_pids
        try:
            nodes.lose_second()
            assert eventually(lambda: sum(map(is_running, pids)) == 2)
            obs, _, _, truncated, _ = envs.step(zeros(envs))
        finally:
            nodes.add_second()
        assert truncated.tolist() == np.not_equal(pids, envs.worker_pids).tolist()
        assert np.array_equal(obs[truncated], before[truncated])
        assert actor_sizes(envs) == [[2, 2]]
        assert has_free_cpus(4)
        assert envs.step(zeros(envs))[0][:, 0, 2].tolist() == np.where(truncated, 0, 3).tolist()
    assert "(2 of 5 in a row)" not in caplog.text


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_lost_actor_has_one_successor_with_its_cpus_even_on_a_full_cluster(cpus):
    with batch(4, Ray(num_cpus=cpus), on_failure="restart") as envs:
        envs.reset()
        actor = actor_of(envs.worker_pids[0])
        actor.kill()
        assert eventually(lambda: not is_running(actor.pid))
        assert envs.step(zeros(envs))[3].tolist() == [True, True, False, False]
        assert actor_sizes(envs) in ([[2], [2]], [[2, 2]])
        assert has_free_cpus(8 - 4 * cpus)

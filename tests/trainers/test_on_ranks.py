import os
import signal
import sys
import threading

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed

from rl4llm.losses.ranks import on_ranks  # noqa: E402


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(threading.enumerate()), sys.excepthook, torch.get_rng_state().tolist()
    yield
    assert (set(threading.enumerate()), sys.excepthook, torch.get_rng_state().tolist()) == before
    assert not dist.is_initialized()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_collectives_join_every_rank(count):
    def work(rank):
        total, gathered = torch.tensor(rank + 1.0), [None] * dist.get_world_size()
        dist.all_reduce(total)
        dist.all_gather_object(gathered, dist.get_rank())
        return total.item(), gathered

    assert on_ranks(count, work) == [(count * (count + 1) / 2, list(range(count)))] * count


def test_subgroups_are_kept_apart():
    def work(rank):
        groups, total = [dist.new_group([0, 1]), dist.new_group([2, 3])], torch.tensor(float(rank))
        dist.all_reduce(total, group=groups[rank // 2])
        return total.item()

    assert on_ranks(4, work) == [1, 1, 5, 5]


def test_ddp_averages_the_gradients():
    def work(rank):
        layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        layer(torch.tensor([[1.0 + 2 * rank]])).backward()
        return layer.module.weight.grad.item()

    assert on_ranks(2, work) == [2, 2]


def test_each_rank_has_random_numbers_of_its_own():
    def work(rank):
        first = torch.rand(1).item()
        dist.barrier()
        return first, torch.rand(1).item()

    first, second = on_ranks(2, work)
    assert first == second


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_one_ranks_error_stops_the_others(failing):
    def work(rank):
        if rank == failing:
            raise KeyError("mine")
        dist.barrier()

    with pytest.raises(KeyError, match="mine"):
        on_ranks(3, work)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_collective_that_one_rank_skips_is_an_error(absent):
    with pytest.raises(RuntimeError, match="would hang"):
        on_ranks(2, lambda rank: rank == absent or dist.barrier())


def test_ranks_that_call_different_collectives_are_an_error():
    with pytest.raises(RuntimeError, match="one rank calls Broadcast where another calls AllReduce"):
        on_ranks(2, lambda rank: dist.barrier() if rank else dist.broadcast(torch.ones(1), 0))


def test_ctrl_c_stops_a_rank_that_would_never_end(request):
    # A job that a shell starts in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def work(rank):
        if rank == 0:
            dist.barrier()
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            pass

    with pytest.raises(KeyboardInterrupt):
        on_ranks(2, work)

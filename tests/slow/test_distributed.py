"""DistributedDataParallel, in two processes on this machine."""

import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.nn.test_replacement import SLOW, X, block, train


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, optimizer = block(SLOW, seed=rank)
    parallel = DistributedDataParallel(model)
    for _ in range(3):
        optimizer.zero_grad()
        first, second = X.chunk(2)[rank].chunk(2)
        with parallel.no_sync():
            (parallel(first).square().mean() / 2).backward()
        (parallel(second).square().mean() / 2).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_train_as_one(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    model, optimizer = block(SLOW)
    train(model, optimizer, 3)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())

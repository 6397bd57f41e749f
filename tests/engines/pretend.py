"""A pretended GPU, whose work the CPU does. It shows how dropsde chooses, and no more."""

import torch

from dropsde.engines import batch, choice, devices
from dropsde.models.student.fused import FusedTriton


def pretend_gpu(patch, free=2**33):
    """It has no fused kernel, so `auto` takes the torch engine there, or a CPU kernel."""
    arithmetic, build = devices._arithmetic, batch.build_objective
    patch.setattr(choice, "_gpus", lambda: 1)
    patch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2**34))
    patch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    patch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    patch.setattr(devices, "_arithmetic", lambda device: arithmetic("cpu"))
    patch.setattr(choice, "noise_kernel_fault", lambda device: None)
    patch.setattr(batch, "build_objective", lambda cell, replicas, device: build(cell, replicas))
    patch.setattr(FusedTriton, "fails_on", lambda cell, device: "it is only pretended")
    devices.forget_trials()

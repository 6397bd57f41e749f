"""Copying between the host and a GPU as seldom as possible, since the host waits for each copy."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_MOST_KEPT_BYTES = 2**16


def on_device(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return an array as a tensor on a device, which must not be written to.

    A small array stays on the device, so the same values are not sent again. If they are constant
    along an axis, as most step sizes are, the length of that axis makes no difference.
    """
    if device.type == "cpu" or not values.size:
        return torch.as_tensor(values, dtype=dtype, device=device)
    sent = values
    for axis in range(values.ndim):
        if (sent == (first := sent.take([0], axis))).all():
            sent = first
    if sent.nbytes > _MOST_KEPT_BYTES:
        return torch.as_tensor(values, dtype=dtype, device=device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _kept(sent.tobytes(), sent.dtype, sent.shape, device, dtype).expand(values.shape)


@lru_cache(maxsize=256)
def _kept(
    contents: bytes,
    array_type: np.dtype,
    shape: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype | None,
) -> Tensor:
    values = np.frombuffer(contents, array_type).reshape(shape)
    return torch.tensor(values, dtype=dtype, device=device)


def on_host(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[np.ndarray]:
    """Return some tensors of one device as arrays of one type. From a GPU they come in one copy."""
    if all(tensor.is_cpu for tensor in tensors):
        return [tensor.to(dtype).numpy() for tensor in tensors]
    joined = torch.cat([tensor.to(dtype).flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]

"""A training step of a transformer block with replaced dropout, beside torch's own dropout."""

import copy

import torch
from torch import nn

import dropsde
from benchmarks.measure import best_seconds, is_quick

# The width, the heads, the examples and their length.
SIZES = [(64, 4, 16, 32), (256, 8, 16, 128), (768, 12, 4, 128)]
NOISES = {"telegraph": {"gamma": 0.1}, "ou": {"gamma": 0.1}, "bernoulli": {}, "gaussian": {}}


def step_of(block: nn.Module, inputs: torch.Tensor, kind: str | None):
    """The forward and backward passes, Adam's step, and the noise's own."""
    block = copy.deepcopy(block)
    optimizer = torch.optim.Adam(block.parameters(), 1e-4)
    if kind:
        dropsde.replace_dropout(block, kind, optimizer=optimizer, quiet=True, **NOISES[kind])

    def step():
        optimizer.zero_grad()
        (block(inputs) - inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    quick = is_quick(__doc__)
    for width, heads, examples, length in SIZES[:1] if quick else SIZES:
        block = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, batch_first=True)
        inputs = torch.randn(examples, length, width)
        steps = {kind or "nn.Dropout": step_of(block, inputs, kind) for kind in (None, *NOISES)}
        times = best_seconds(steps, rounds=1 if quick else 12)
        print(f"\nwidth {width}, {examples} sequences of {length}: ms per step")
        for name, time in times.items():
            print(f"  {name:<16}{time * 1e3:7.2f}{time / times['nn.Dropout']:7.2f} x")


if __name__ == "__main__":
    main()

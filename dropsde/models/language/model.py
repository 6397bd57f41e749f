"""A causal transformer of torch's own layers, which is run as a user's module would be."""

from functools import partial

import torch
from torch import Tensor, nn

from dropsde.models.language.settings import Transformer
from dropsde.models.own.module import ModuleObjective, WholeModule
from dropsde.noise.stream import Replicas
from dropsde.objectives.sample import Sample
from dropsde.scenario import Cell


class LanguageModel(nn.Module):
    """Maps tokens (example, position) to the logits of each next token."""

    def __init__(self, settings: Transformer, vocabulary: int, context: int) -> None:
        super().__init__()
        width = settings.width
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        sizes = width, settings.heads, 4 * width, settings.dropout
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, "gelu", batch_first=True, norm_first=True)
            for _ in range(settings.layers)
        )
        self.norm, self.readout = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[-1]
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return self.readout(self.norm(hidden))


def objective(cell: Cell, replicas: Replicas, data: Sample) -> ModuleObjective:
    assert isinstance(cell.model, Transformer)
    build = partial(LanguageModel, cell.model, data.shape.outputs, *data.shape.inputs)
    return ModuleObjective(cell, WholeModule(cell, build, replicas, data), data)

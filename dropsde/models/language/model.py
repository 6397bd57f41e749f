"""A causal transformer built from torch's own layers, and the windows of text that it learns.

The transformer is run in the same way as a user's module.
"""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.data.source import load_data
from dropsde.errors import ScenarioError
from dropsde.models.language.settings import Transformer
from dropsde.models.own.module import ModuleObjective, WholeModule
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.data import Text


class LanguageModel(nn.Module):
    """Maps tokens (example, position) to each next token's logits (example, position, token)."""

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
    """Return the transformer's loss on the windows of a text."""
    assert isinstance(cell.model, Transformer)
    build = partial(LanguageModel, cell.model, data.shape.outputs, *data.shape.inputs)
    return ModuleObjective(cell, WholeModule(cell, build, replicas, data), data)


def sample(cell: Cell, replicas: Replicas) -> Sample:
    """Cut a text into windows, in which each character's target is the next character.

    Each replica gets its own random split into a training and a test set. Windows do not overlap,
    so no target is in both.
    """
    settings = cast(Text, cell.data)
    if not cell.model.keeps_integers:
        remedy = "Use model.kind: transformer or module."
        raise ScenarioError(f"{cell.model.kind} cannot read a text. {remedy}", "data")
    if not cell.criterion.takes_classes(True):
        raise ScenarioError("characters are classes. Set criterion: cross_entropy.", "criterion")
    corpus, context = load_data(settings), settings.context
    if (count := (len(corpus.tokens) - 1) // context) < 2:
        problem = f"the text has {len(corpus.tokens):,} characters, too few for two examples."
        raise ScenarioError(f"{problem} Lower it, or give more text.", "data.context")
    train, held_out = settings.split_sizes(count)
    test = min(held_out, settings.test_limit or held_out)
    shape = Shape(
        (context,),
        len(corpus.alphabet),
        train,
        test,
        classes=(context,),
        has_accuracy=True,
        integer_inputs=True,
    )

    def examples(windows: np.ndarray) -> Examples:
        positions = np.sort(windows).astype(np.int64)[..., None] * context + np.arange(context + 1)
        tokens = torch.as_tensor(corpus.tokens[positions]).to(replicas.device, torch.int64)
        return Examples(tokens[..., :-1], tokens[..., 1:])

    def split() -> list[Examples]:
        order = np.stack([stream.permutation(count) for stream in replicas.streams(Purpose.SPLIT)])
        return [examples(order[:, held_out : held_out + train]), examples(order[:, :test])]

    return Sample(shape, split)

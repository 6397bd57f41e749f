"""Making a sample of a text: windows in which each character's target is the next one."""

from typing import cast

import numpy as np
import torch

from dropsde.data.source import load_data
from dropsde.errors import ScenarioError
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.data import Text


def sample(cell: Cell, replicas: Replicas) -> Sample:
    """Give each replica its own random split. Windows do not overlap, so no target is in two."""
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
        places = np.sort(windows).astype(np.int64)[..., None] * context + np.arange(context + 1)
        tokens = torch.as_tensor(corpus.tokens[places]).to(replicas.device, torch.int64)
        return Examples(tokens[..., :-1], tokens[..., 1:])

    def split() -> list[Examples]:
        order = np.stack([each.permutation(count) for each in replicas.streams(Purpose.SPLIT)])
        return [examples(order[:, held_out : held_out + train]), examples(order[:, :test])]

    return Sample(shape, split)

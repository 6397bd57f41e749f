"""Building a user's torch module for one replica, and calling it on a batch of examples."""

import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.nn.dropouts import objection_to
from dropsde.nn.replacement import with_torch_dropouts
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.own_code import TRIAL_RESULTS, blamed_on
from dropsde.objectives.sample import Sample
from dropsde.runtime.torch_settings import borrowed_generator
from dropsde.scenario import Cell
from dropsde.scenario.objects import copy_of, tied_by_memory

TRIAL_EXAMPLES = 4
_SEARCHED_EXAMPLES = 10_000


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's generators, and afterwards put them back as they were."""
    on_gpu = device.type == "cuda"
    with borrowed_generator([device] if on_gpu else []):
        numpy_state, python_state = np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@dataclass
class Builder:
    """Makes modules from what the user gave under the setting `key`.

    `source` is a module, which is copied, or a function of no arguments that builds one.
    """

    source: nn.Module | Callable[[], nn.Module]
    key: str
    replicas: Replicas
    sample: Sample
    # What trials have shown about the module. All builders of the same settings share it.
    trial_results: dict[str, Any]
    # Whether it is a whole model, and not a feature map, which is used in the mode that it has.
    is_whole: bool = True

    def __post_init__(self) -> None:
        if "takes integers" not in self.trial_results:
            self.trial_results["takes integers"] = self._needs_integers()
        self.takes_integers: bool = self.trial_results["takes integers"]

    def build(self, replica: int) -> nn.Module:
        """Return a new module for the replica with this number, in the run's precision."""
        with blamed_on(self.key), self._seeded_for(replica):
            module = self._converted(self._new())
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                modes = {layer: layer.training for layer in module.modules()}
                # In eval mode, so that no statistic is updated.
                with torch.no_grad():
                    self.call(module.eval(), self.trial_batch(0).cpu())
                module.train()
                for layer, training in modes.items():
                    layer.training = training
            return module.to(self.replicas.device)

    def for_training(self, replica: int) -> nn.Module:
        """Build a module in training mode, whose only dropouts are those that a run can catch."""
        module = with_torch_dropouts(self.build(replica))
        if self.is_whole:
            with blamed_on(self.key):
                _switch_to_training(module)
        for layer in module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # The flat weights take only dense gradients.
            elif type(layer) in (nn.RNN, nn.LSTM, nn.GRU) and not layer.training:
                # The same function, in the only mode in which cuDNN gives its gradient.
                vars(layer).update(dropout=0.0, training=True)
        return module

    def call(self, module: Callable[..., Any], inputs: Tensor) -> Any:
        """Call a module on some examples (example, ...), and return its outputs or their `logits`.

        It gets a copy of the examples, since it may write into its inputs.
        """
        keywords, types = self.sample.shape.keywords, {"int": torch.int64, "bool": torch.bool}
        if not keywords:
            is_ready = inputs.is_floating_point() or self.takes_integers
            call = partial(module, inputs.clone() if is_ready else inputs.to(self.replicas.dtype))
        else:
            columns = inputs.split([math.prod(shape) for _, shape, _ in keywords], dim=-1)
            named = {
                name: values.reshape(-1, *shape).to(types.get(kind, self.replicas.dtype), copy=True)
                for (name, shape, kind), values in zip(keywords, columns, strict=True)
            }
            call = partial(module, **named)
        # Compiled code would hide its dropouts. Without the compiler loaded, there is none.
        with (
            torch.compiler.set_stance("force_eager")
            if "torch._dynamo" in sys.modules
            else nullcontext()
        ):
            outputs = call()
        if isinstance(outputs, Mapping):
            return outputs.get("logits", outputs)
        return getattr(outputs, "logits", outputs)

    def _needs_integers(self) -> bool:
        """Tell whether whole-number inputs must stay integers.

        They do for a whole module. A feature map gets them as floats, unless it fails on those.
        """
        if self.is_whole or not self.sample.shape.integer_inputs:
            return self.sample.shape.integer_inputs
        with suppress(Exception), self._seeded_for(0), torch.no_grad():
            self._converted(self._new())(self.trial_batch(0).to("cpu", self.replicas.dtype))
            return False
        return True

    def trial_batch(self, number: int) -> Tensor:
        """Return the trial batch with this number, which holds a few real examples.

        Its first example is the one with the least padding, so that no dropout is seen too small.
        """
        inputs = self.sample.train.inputs[0]
        others = torch.arange(1, TRIAL_EXAMPLES) + number * (TRIAL_EXAMPLES - 1)
        batch = inputs[[self._fullest_row, *((self._fullest_row + others) % len(inputs)).tolist()]]
        return batch.to(self.replicas.dtype) / 255 if batch.dtype == torch.uint8 else batch

    @cached_property
    def _fullest_row(self) -> int:
        rows = self.sample.train.inputs[0, :_SEARCHED_EXAMPLES].flatten(1)
        return int(rows.count_nonzero(1).argmax())

    def _seeded_for(self, replica: int) -> AbstractContextManager[None]:
        """Seed the generators for building a replica's module. Copies of a module share a seed."""
        number = 0 if isinstance(self.source, nn.Module) else replica
        share = Stream(self.replicas.seed, Purpose.INIT, number).uniform(1)[0]
        # A builder may make its layers on the GPU, also for a trial on the CPU.
        uses_gpu = torch.cuda.is_initialized() and self.replicas.device.type == "cpu"
        return seeded(
            int(share * 2**32), torch.device("cuda") if uses_gpu else self.replicas.device
        )

    def _new(self) -> nn.Module:
        """Return a module that shares no tensor with any other."""
        if isinstance(self.source, nn.Module):
            return copy_of(self.source)
        if not isinstance(module := self.source(), nn.Module):
            problem = f"gives {type(module).__name__}. Give a torch module, or return one."
            raise ScenarioError(problem, self.key)
        if tied := tied_by_memory(module):
            raise ScenarioError(f"{tied}. Use one in both places.", self.key)
        if "reuses tensors" not in self.trial_results:
            self.trial_results["reuses tensors"] = self._reuses_tensors()
        return copy_of(module) if self.trial_results["reuses tensors"] else module

    def _reuses_tensors(self) -> bool:
        """Tell whether the builder puts one layer, such as a pretrained one, into all modules."""
        with self._seeded_for(0):
            modules = self.source(), self.source()
        first, second = ([*module.parameters(), *module.buffers()] for module in modules)
        return not set(map(_memory_of, first)).isdisjoint(map(_memory_of, second))

    def _converted(self, module: nn.Module) -> nn.Module:
        """Bring a module to the run's precision, with its complex tensors."""
        dtype = self.replicas.dtype
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_complex():
                tensor.data = tensor.data.to(dtype.to_complex())
        return module.double() if dtype == torch.float64 else module.float()


def trial_results_for(cell: Cell, replicas: Replicas) -> dict[str, Any]:
    """Return what trials have shown about a cell's code. Cells of the same problem share it."""
    parts = {"seed", "model", "data", "criterion", "precision"}
    key = repr(cell.model_dump(include=parts, warnings=False)), str(replicas.device)
    return TRIAL_RESULTS.setdefault(key, {})


def switch_off_other_dropouts(module: nn.Module) -> dict[str, str]:
    """Switch off the dropouts that can take no noise, and return the reasons by their paths."""
    reasons = {}
    for path, layer in module.named_modules():
        if (objection := objection_to(layer)) and not isinstance(layer, torch.jit.ScriptModule):
            reasons[path or type(module).__name__] = objection
            setattr(layer, "dropout" if isinstance(layer, nn.RNNBase) else "p", 0.0)
    return reasons


def _switch_to_training(module: nn.Module) -> None:
    """Call the module's own `train`. A single layer or a frozen part in eval mode stays so."""

    def kept_in_eval_mode(parent: nn.Module) -> Iterator[nn.Module]:
        for part in parent.children():
            is_trained = any(parameter.requires_grad for parameter in part.parameters())
            is_single = next(part.children(), None) is None
            if part.training:
                yield from kept_in_eval_mode(part)
            elif is_single or not is_trained:
                yield part

    kept = list(kept_in_eval_mode(module)) if module.training else []
    module.train()
    for part in kept:
        part.eval()


def _memory_of(tensor: Tensor) -> int:
    """Return a number that is equal for two tensors if they share their storage."""
    is_plain = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() if is_plain else 0) or id(tensor)

"""What the settings of every model have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from dropsde.errors import ScenarioError
from dropsde.scenario.data import Data
from dropsde.scenario.settings import Count, Family


@dataclass(frozen=True)
class Measurement:
    """One variable of the results."""

    label: str
    dims: tuple[str, ...] = ()
    log_scale: bool = False
    # False for what is stored once per replica, not at each snapshot.
    evolves: bool = True


COMMON_MEASUREMENTS = {
    "loss": Measurement("loss $L$", log_scale=True),
    "noisy_loss": Measurement(r"noisy loss $L(w, \eta)$", log_scale=True),
    "test_loss": Measurement("test loss", log_scale=True),
    "regularizer": Measurement("regularizer $R$"),
    "penalty": Measurement("penalty $vR$"),
    "position": Measurement("position in weight space", ("coordinate",)),
    "parameters": Measurement("final weights", ("parameter",), evolves=False),
    "examples": Measurement("training examples", evolves=False),
    "diverged": Measurement("diverged", evolves=False),
}
BOUND_MEASUREMENTS = {
    "amplitude_sum": Measurement("sum of the units' root mean square outputs", evolves=False),
    "whitened_input_norm": Measurement("norm of the whitened inputs", evolves=False),
}


class ModelSettings(Family):
    kinds: ClassVar[dict[str, str]] = {
        "student_teacher": "dropsde.scenario.student_teacher:StudentTeacher",
        "matrix_sensing": "dropsde.scenario.factorization:MatrixSensing",
        "matrix_completion": "dropsde.scenario.factorization:MatrixCompletion",
        "linear": "dropsde.scenario.network:Linear",
        "mlp": "dropsde.scenario.network:MLP",
        "cnn": "dropsde.scenario.network:CNN",
        "alexnet": "dropsde.scenario.network:AlexNet",
        "custom": "dropsde.scenario.network:Custom",
    }
    # The `Model` subclass that computes with these settings, as "module:name".
    implementation: ClassVar[str]
    measurements: ClassVar[dict[str, Measurement]] = COMMON_MEASUREMENTS
    # The scalar measurements that the closing table and the figures show, most telling first.
    headline: ClassVar[tuple[str, ...]] = ("loss", "test_loss", "regularizer")

    width: Count

    @property
    def has_examples(self) -> bool:
        """Whether the loss is a mean over finitely many examples."""
        return True

    @property
    def code_file(self) -> Path | None:
        """The user's file that building the model would run."""
        return None

    def check_data(self, data: Data | None) -> None:
        """Raise a `ScenarioError` unless the model can be trained with `data`."""
        if data:
            raise ScenarioError(f"this {self.kind} makes its own examples. Remove it.", "data")

    def is_logarithmic(self, name: str) -> bool:
        return name in self.measurements and self.measurements[name].log_scale

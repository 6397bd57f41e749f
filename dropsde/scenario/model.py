"""What the settings of every model have in common."""

from dataclasses import dataclass
from typing import ClassVar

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
    "diverged": Measurement("diverged", evolves=False),
}


class ModelSettings(Family):
    kinds: ClassVar[dict[str, str]] = {
        "student_teacher": "dropsde.scenario.student_teacher:StudentTeacher",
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

    def is_logarithmic(self, name: str) -> bool:
        return name in self.measurements and self.measurements[name].log_scale

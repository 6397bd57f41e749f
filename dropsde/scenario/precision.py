"""What `precision: auto` chooses: float32, unless a step's drift would be lost to rounding."""

from collections.abc import Collection

from dropsde.scenario.dynamics import MAX_DECAY_PER_STEP, Descent, Dynamics, Flow
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import Noise

# float32 resolves a change of 6e-8 of a weight. The noise's drift is known only to its order of
# magnitude, and so needs a wider margin than the step size or the weight decay.
_LEAST_DRIFT, _LEAST_CHANGE = 1e-5, 1e-6


def lost_to_float32(model: ModelSettings, noises: Collection[Noise], dynamics: Dynamics) -> str:
    """Name a change that each step makes and that float32 would round away, if there is one."""
    step = dynamics.drift_speed
    if isinstance(dynamics, Flow):
        rates = [noise.decay_rate for noise in noises if noise.correlated and noise.decay_rate]
        step *= min([dynamics.dt, *(MAX_DECAY_PER_STEP / rate for rate in rates)])
    if step < _LEAST_CHANGE:
        return f"steps of {step:.1g}"
    # Minibatches and Adam keep the weights moving, and then the rounding has no direction.
    if isinstance(dynamics, Descent) and (dynamics.batch_size or dynamics.optimizer != "sgd"):
        return ""
    if 0 < (decay := step * (dynamics.weight_decay or 0)) < _LEAST_CHANGE:
        return f"a weight decay of {decay:.1g} a step"
    drift = step * model.drift_scale * max(noise.variance for noise in noises)
    return f"a drift of about {drift:.1g} a step" if 0 < drift < _LEAST_DRIFT else ""

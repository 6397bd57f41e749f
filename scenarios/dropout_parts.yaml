# Dropout's effect, split into its penalty's part and its jitter's, against gamma.
#
# `averaged` has only the penalty, which lowers R at the same pace for every gamma. `implicit` has
# only the jitter, which works against the penalty and nearly cancels it under slow noise. The
# figure `parts` shows both beside the slow flow: `katzenberger` predicts the penalty's part, and
# `limit` the whole effect.

replicas: 64                        # the same start, so that their mean is the drift

model:
  kind: matrix_sensing
  width: 3
  target: {matrix: [[1.25, 0.35], [0.1, 0.655]]}   # U V' of the factors below
  init:
    u: [[1.2, 0.1, 0.2], [0.0, 0.8, 0.1]]
    v: [[1.0, 0.1, 0.2], [0.2, 0.8, 0.15]]

noise: {kind: ou, sigma: 0.012}

# The duration in slow time, rate * sigma^2 * t. It is short, since the parts add only at first.
dynamics: {kind: flow, method: heun, dt: 0.025, slow_duration: 0.05}

record: {points: 41, spacing: linear}

baselines: [noiseless, averaged, implicit, limit, katzenberger]

sweep:
  noise.gamma: [0.5, 1, 2, 4, 8, 16]

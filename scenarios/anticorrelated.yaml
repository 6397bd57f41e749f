# Anticorrelated against fresh noise on the gradient, beside the slow flow.
#
# The factors start at zero loss, at a sharp point of the set of zero-loss points. Anticorrelated
# noise takes back each kick at the next step, so it does not spread the weights along that set. It
# only moves them to flatter points, as `limit` predicts with no fitted number. Fresh noise has such
# a drift too, but even at a sixth of the strength it spreads the weights much further than it moves
# their mean, so there `limit` is flagged.

replicas: 512                       # the same start, so that their mean is the drift

model:
  kind: matrix_sensing
  width: 2
  target: {matrix: [[1, 0], [0, 0.6]]}   # U V' of the factors below
  init:
    u: [[2, 0], [0, 1.5]]
    v: [[0.5, 0], [0, 0.4]]

noise: {kind: gaussian, at: gradient, sigma: 0.3}

dynamics: {kind: descent, lr: 0.1, steps: 4000}

record: {points: 21, spacing: linear, also: [curvature]}

baselines: [noiseless, limit]

cases:
  anticorrelated: {noise.lags: [-0.5]}
  anticorrelated, momentum 0.5: {noise.lags: [-0.5], dynamics.momentum: 0.5}
  fresh: {noise.sigma: 0.05}

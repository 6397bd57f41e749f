# The slow flow: small noise on a factorization, against theory at every gamma.
#
# The factors start at zero loss, unbalanced. Noise moves them along the set of zero-loss points.
# `katzenberger` is that drift for infinitely fast noise: plain descent on R. `limit` allows for
# the weights following the noise, and holds at any gamma. Neither has a fitted number. Each is
# flagged outside its range: `katzenberger` under slow noise, and `limit` in a run with few
# correlation times.

replicas: 128                       # the same start, so that their mean is the drift

model:
  kind: matrix_sensing
  width: 3
  target: {matrix: [[1.25, 0.35], [0.1, 0.655]]}   # U V' of the factors below
  init:
    u: [[1.2, 0.1, 0.2], [0.0, 0.8, 0.1]]
    v: [[1.0, 0.1, 0.2], [0.2, 0.8, 0.15]]

noise: {kind: ou, sigma: 0.07}

# The duration in slow time, rate * sigma^2 * t.
dynamics: {kind: flow, method: heun, dt: 0.0125, slow_duration: 0.3}

record: {points: 41, spacing: linear}

baselines: [limit, katzenberger]

sweep:
  noise.gamma: [0.3, 1, 3, 10, 30]

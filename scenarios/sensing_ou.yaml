# OU dropout on a factorization: the gamma x sigma sweep.
#
# Fast noise acts as the penalty sigma^2 R and shrinks the spectrum. Slow noise takes far longer:
# the factors follow it, so the noisy loss stays near zero while the loss without noise is large.

replicas: 16

model:
  kind: matrix_sensing
  width: 8
  target: {shape: [8, 6], singular_values: [1.5, 1, 0.3]}
  init: {std: 0.3}

noise: {kind: ou}

dynamics: {kind: flow, dt: 0.02, duration: 200}

record: {points: 100}

baselines: [noiseless, averaged, predicted]

sweep:
  noise.gamma: [0.02, 0.2, 2, 20]
  noise.sigma: [0.15, 0.3, 0.5]

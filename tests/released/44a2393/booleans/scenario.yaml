seed: 0
model: {kind: mlp, width: 3, bias: true, samples: 8, test_samples: 8, activation: relu, batch_norm: 
    false}
criterion: {kind: squared}
noise: {kind: ou, from: 0.0, per: auto, mask: auto, relative: false, sigma: 0.3, gamma: 1.0}
extra_noise:
  off: {kind: none, from: 0.0, until: 2.0, per: auto, mask: auto, relative: false}
dynamics:
  kind: descent
  lr: 0.05
  steps: 3
  optimizer: sgd
  momentum: 0.0
  nesterov: false
  betas: [0.9, 0.999]
  eps: 1e-08
record: {points: 2, spacing: log, weights: true}
precision: float64
tf32: false
engine: torch
device: auto
replicas: 2
baselines: [noiseless]
analyses: [noise]
sweep:
  model.bias: [true, false]
cases: {}

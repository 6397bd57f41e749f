seed: 0
model: {kind: module, module: python-object-94e70a8d1e88f358}
criterion: {kind: squared}
data: {kind: arrays, test_fraction: 0.1, standardize: false, x: python-object-b0702c5fbaa2f8b2, y: 
    python-object-ac46062ec3a8f0bd}
noise: {kind: telegraph, from: 0.0, per: auto, mask: auto, relative: false, p: 0.25, gamma: 0.3}
dynamics:
  kind: descent
  lr: 0.02
  steps: 8
  optimizer: sgd
  momentum: 0.0
  nesterov: false
  betas: [0.9, 0.999]
  eps: 1e-08
record: {points: 2, spacing: log, weights: true}
precision: float32
tf32: false
engine: auto
device: cpu
replicas: 2
baselines: [noiseless]
analyses: []
sweep: {}
cases: {}

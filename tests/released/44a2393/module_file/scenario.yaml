seed: 0
model: {kind: module, module: /tmp/stored/network.py:build}
criterion: {kind: squared}
data: {kind: table, test_fraction: 0.1, standardize: true, decimal: auto, missing: refuse, path: 
    /tmp/stored/table.csv}
noise: {kind: telegraph, from: 0.0, per: auto, mask: auto, relative: false, p: 0.25, gamma: 0.3}
dynamics:
  kind: descent
  lr: 0.02
  steps: 8
  batch_size: 8
  optimizer: adam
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

seed: 0
model:
  kind: student_teacher
  width: 4
  dim: 2
  beta: sqrt_n
  teacher: {units: 3}
  init: {std: 0.2}
  mirrored: false
criterion: {kind: squared}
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
sweep:
  noise.gamma: [0.1, 1]
cases: {}

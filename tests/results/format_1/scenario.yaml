seed: 0
model:
  kind: student_teacher
  width: 4
  dim: 2
  beta: sqrt_n
  teacher: {units: 3}
  init: {std: 0.2}
  mirrored: false
noise: {kind: ou, per: auto, sigma: 0.5, gamma: 1.0}
dynamics: {kind: flow, rate: 1.0, dt: 0.05, duration: 1.0, method: euler}
record: {points: 5, spacing: log, weights: false}
precision: float32
tf32: false
engine: auto
device: auto
replicas: 2
baselines: [noiseless, averaged]
analyses: [long_run, noise, torchsde]
sweep:
  noise.gamma: [0.1, 1]
cases:
  ou: {}
  bernoulli:
    noise: {kind: bernoulli, p: 0.2}
    dynamics: {kind: descent, lr: 0.05, steps: 3}

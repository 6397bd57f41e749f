seed: 0
model:
  kind: student_teacher
  width: 10
  dim: 2
  beta: sqrt_n
  teacher:
    angles: [20.0, 80.0, 150.0]
  init: {std: 0.2}
  mirrored: false
noise: {kind: ou, per: auto, sigma: 0.5, gamma: 1.0}
dynamics: {kind: flow, rate: 1.0, dt: 0.05, duration: 2.0, method: euler}
record: {points: 3, spacing: log, weights: false}
precision: float64
tf32: false
engine: auto
device: cpu
replicas: 2
baselines: [averaged]
analyses: []
sweep: {}
cases:
  student: {}
  sensing:
    model:
      kind: matrix_sensing
      width: 3
      target:
        shape: [5, 4]
        rank: 2
    dynamics: {kind: descent, lr: 0.05, steps: 40}
    noise: {kind: bernoulli, p: 0.2}

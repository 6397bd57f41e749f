# Slow noise regularizes later, not never: the main job's student, fifty times as long.
#
# Read the time course for how fast the norms equalize, and the last half for how far.

seed: 0
replicas: 8

model:
  kind: student_teacher
  width: 50
  dim: 2
  beta: sqrt_n
  teacher: {angles: [20, 80, 150]}
  init: {std: 0.2}

noise: {kind: ou, sigma: 0.5}
dynamics: {kind: flow, rate: 1.0, dt: 0.05, duration: 50000}
record: {points: 200, spacing: log}
baselines: [noiseless, averaged]

sweep:
  noise.gamma: [1e-3, 1e-2, 0.1, 1]

# The small-noise limit: runs with different sigma fall on one curve in slow time.
#
# Slow time is s = rate * sigma^2 * t. With `slow_duration`, halving sigma runs four times as
# long, and all cells end at the same s.

replicas: 16

model:
  kind: student_teacher
  width: 50
  beta: sqrt_n
  teacher: {angles: [20, 80, 150]}

noise: {kind: ou}

dynamics: {kind: flow, dt: 0.05, slow_duration: 150}

record: {points: 100, spacing: linear}

baselines: []

sweep:
  noise.gamma: [0.3, 3]
  noise.sigma: [0.1, 0.15, 0.25]

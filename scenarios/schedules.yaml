# When in training should dropout act? The student under constant, early, late and falling noise.
#
# Noise equalizes the units' norms for good, but its jitter costs loss only while it acts. So all four
# end at nearly the same spread of norms, and those that end without noise at a far smaller loss.

replicas: 16

model:
  kind: student_teacher
  width: 50
  teacher: {angles: [20, 80, 150]}
  init: {std: 0.2}

noise: {kind: ou, gamma: 1.0, sigma: 0.5}
dynamics: {kind: flow, dt: 0.05, duration: 200}
record: {points: 201, spacing: linear}
baselines: [noiseless, predicted]
analyses: [noise, step, settled]

# All four have about the same mean variance, 0.25, and so the same slow time.
cases:
  constant: {}
  early: {noise.sigma: {schedule: [0.707, 0], times: [0, 100], shape: step}}
  late: {noise.sigma: {schedule: [0, 0.707], times: [0, 100], shape: step}}
  falling: {noise.sigma: {schedule: [0.866, 0]}}

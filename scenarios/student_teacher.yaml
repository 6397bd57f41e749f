# OU dropout on a ReLU student: how its memory and its strength shape the weights.
#
# Without noise the units line up with the teacher's three rays, at whatever norms they happen to
# have. Dropout equalizes the norms, so rays become blobs. It does so quickly where the noise is
# faster than the weights. At small gamma they follow the noise, which delays the equalizing.

seed: 0
replicas: 8                         # independent starts and noise paths; the error bars come from these

model:
  kind: student_teacher
  width: 50                         # n, the number of units that the noise acts on
  dim: 2
  beta: sqrt_n                      # f = (beta / n) * sum_i (1 + eta_i) * relu(w_i . x)
  teacher: {angles: [20, 80, 150]}  # unit vectors, in degrees
  init: {std: 0.2}
  # samples: 200                    # left out: the exact population loss

# eta has standard deviation sigma and forgets its past in a time 1 / gamma.
noise: {kind: ou, gamma: 1.0, sigma: 0.5}

# dw/dt = -rate * grad L(w, eta). A cell with gamma * dt > 0.5 takes sub-steps.
dynamics: {kind: flow, rate: 1.0, dt: 0.05, duration: 1000}

record: {points: 200, spacing: log}

# Beside each run: the same start without noise, on the noise's average, and as theory predicts it.
baselines: [noiseless, averaged, predicted]

# All cells share their starts and their random numbers, so differences between them are paired.
sweep:
  noise.gamma: [1e-3, 1e-2, 0.1, 1, 10]
  noise.sigma: [0.25, 0.5, 1]

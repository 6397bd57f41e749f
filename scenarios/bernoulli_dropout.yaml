# Gradient descent without and with Bernoulli dropout.
#
# Each step drops every unit with probability p and scales the rest by 1 / (1 - p). On average
# that adds v * R to the loss, with v = p / (1 - p), and the `averaged` baseline descends on that
# sum directly. `noiseless` is the same student without dropout.

replicas: 8

model:
  kind: student_teacher
  width: 50
  beta: sqrt_n
  teacher: {angles: [20, 80, 150]}
  init: {std: 0.2}

noise: {kind: bernoulli, p: 0.5}

# Time counts steps. The step size is part of the model: a larger one leaves wider blobs.
dynamics: {kind: descent, lr: 0.05, steps: 20000}

# `predicted` allows for the jitter of the steps, which `averaged` leaves out.
baselines: [noiseless, averaged, predicted]

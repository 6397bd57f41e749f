# Completing a low-rank matrix from unevenly sampled entries: R is a weighted trace norm.
#
# Row i and column j are seen with probabilities p_i and q_j. Dropout drives R down to
# |diag(sqrt p) U V' diag(sqrt q)|_*^2 / width, so rows that are seen often are penalised most.

replicas: 8

model:
  kind: matrix_completion
  width: 12
  target: {shape: [60, 40], rank: 3}
  sampling: {skew: 0.5}             # p_i and q_j fall as position^-0.5
  samples: 3000
  label_noise: 0.5

noise: {kind: bernoulli}            # with minibatches, each example gets its own mask

dynamics: {kind: descent, lr: 0.3, batch_size: 100, epochs: 1000}

record: {points: 100}

sweep:
  noise.p: [0.05, 0.2, 0.5]

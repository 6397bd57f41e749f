# Dropout on a factorization shrinks the spectrum, as a squared trace norm would.
#
# The columns of U and V are dropped. The product U V' is all that the loss sees, so the factors
# are free to equalize their columns, and R falls to the least value that the product allows:
# its squared trace norm over the width. That shrinks every singular value by the same amount,
# and removes the small ones.

replicas: 8

model:
  kind: matrix_sensing
  width: 4
  target: {matrix: [[3, 0, 0], [0, 2, 0], [0, 0, 0.3]]}
  init: {std: 0.5}
  # samples: 40                     # Gaussian measurements; left out: the loss |M - U V'|^2

noise: {kind: bernoulli}

# The closed form is the limit of small steps. A larger lr scatters the spectrum around it.
dynamics: {kind: descent, lr: 0.002, steps: 20000}

record: {points: 100}

sweep:
  noise.p: [0.1, 0.3, 0.5]          # p = 0.5 gives the singular values 13/6, 7/6 and 0

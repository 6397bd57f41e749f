# Label noise recovers a sparse vector from fewer examples than inputs, after HaoChen et al.
#
# f = x . (v * v) has 100 inputs, of which five have the true weight 1, and it sees 40 examples.
# From v = 1, plain descent fits them with a dense vector, at a squared error of 60 to 90.
# Noise on the labels drives it along the fitting solutions to the sparse one, and the falling
# step size then lets it settle there, at a squared error of about 0.1.

replicas: 3

model: {kind: sparse_regression, width: 100, support: 5, samples: 40, init: 1}

noise: {kind: gaussian, at: labels}

dynamics: {kind: descent, lr: 0.0025, steps: 150000, decay: {factor: 0.1, every: 50000}}

record: {points: 61, spacing: linear}

baselines: []                       # sigma = 0 is the run without noise

sweep:
  noise.sigma: [0, 6]

# A two-layer ReLU network: dropout penalises the path norm, which bounds the gap.
#
# For symmetric, isotropic inputs and no biases, the mean of R is half the squared path norm.
# Inputs on a sphere keep the labels within [-1, 1], as the valid bound needs.

replicas: 8

model:
  kind: mlp
  width: 32
  teacher: {dim: 8, units: 4, scale: 0.5, inputs: sphere}
  samples: 200

noise: {kind: bernoulli, per: example}

dynamics: {kind: descent, lr: 0.05, steps: 3000}

record: {points: 50}

baselines: [noiseless]

sweep:
  noise.p: [0.1, 0.3, 0.5]

# Dropout, DropConnect, weight noise and label noise on one small network that overfits.
#
# Each run stands beside descent on its loss averaged over the noise. That explains the test
# loss of the first three. Label noise averages to nothing, so whatever it does comes from its
# fluctuations.

replicas: 8

model:
  kind: mlp
  width: 64
  activation: tanh
  samples: 60
  teacher: {dim: 10, units: 3, scale: 3, label_noise: 0.3}

dynamics: {kind: descent, lr: 0.1, steps: 3000}

record: {points: 30}

cases:
  dropout: {noise: {kind: bernoulli, p: 0.2, per: example}}
  DropConnect: {noise: {kind: bernoulli, p: 0.05, at: weights}}
  weight noise: {noise: {kind: gaussian, sigma: 0.05, at: weights, acts: add}}
  label noise: {noise: {kind: gaussian, sigma: 1, at: labels}}

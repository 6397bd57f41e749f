# The same network under true gradient flow, which takes the whole training set at every step.
#
# That is affordable only on a subset. Here time is continuous, the `step` analysis checks dt, and
# the `torchsde` analysis integrates the first steps again.

replicas: 3

model: {kind: cnn, width: 32}

data: {kind: fashion_mnist, train_limit: 128, test_limit: 1000}

noise: {kind: ou}

dynamics: {kind: flow, dt: 0.01, duration: 10}

record: {points: 21, spacing: linear}

sweep:
  noise.gamma: [0.4, 4, 40]
  noise.sigma: [0.3, 0.6]

# A Fashion-MNIST classifier as people train it, with dropout whose masks have a memory.
#
# It has cross-entropy, momentum, weight decay, batch norm, and dropout on both hidden layers. One
# mask serves a whole batch and lasts about 1 / gamma steps. Standard dropout, which has a fresh
# mask for every example, stands beside it, and so does training without dropout.

replicas: 3

model: {kind: mlp, hidden: [96], width: 64, bias: true, batch_norm: true}

data: {kind: fashion_mnist, train_limit: 20000}   # downloaded once; or give path: FOLDER

criterion: cross_entropy

noise: {kind: telegraph, p: 0.2, at: hidden}

dynamics: {kind: descent, lr: 0.05, momentum: 0.9, weight_decay: 5e-4, batch_size: 125, epochs: 8, decay: {factor: 0.2, every: 6}}

record: {points: 9, spacing: linear}

baselines: [noiseless]

sweep:
  noise.gamma: [0.001, 0.01, 0.1, 1, 10]

cases:
  one mask a batch: {}
  standard dropout: {noise: {kind: bernoulli, p: 0.2, at: hidden}}

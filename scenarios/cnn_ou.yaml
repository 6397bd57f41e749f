# OU dropout on the Fashion-MNIST network under minibatch descent: the gamma x sigma sweep.
#
# Time counts steps, so a mask with gamma = 0.01 lasts about a hundred batches, and one with
# gamma = 10 is fresh at each. All examples of a batch share the mask.

replicas: 3

model: {kind: cnn, width: 64}

data: {kind: fashion_mnist, train_limit: 10000}   # downloaded once; or give path: FOLDER

noise: {kind: ou}

dynamics: {kind: descent, lr: 0.02, batch_size: 64, epochs: 6}

record: {points: 7, spacing: linear}

sweep:
  noise.gamma: [0.001, 0.01, 0.1, 1, 10]
  noise.sigma: [0.3, 0.6]

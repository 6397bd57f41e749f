# AlexNet on 2,000 images of CIFAR-10, without and with dropout, in minutes on two cores.
#
# So few images give few steps, so the batches are small, and the step with them.
# With a copy of the data at hand, add --set data.path=FOLDER.

replicas: 1

model: {kind: alexnet, width: 256}

data: {kind: cifar10, train_limit: 2000, test_limit: 1000}

noise: {kind: bernoulli}

dynamics: {kind: descent, lr: 0.05, batch_size: 32, epochs: 8, decay: {factor: 0.3, every: 6}}

record: {points: 3, spacing: linear}

baselines: []

sweep:
  noise.p: [0, 0.5]

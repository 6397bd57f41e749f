# The paper's Figure 2 on Fashion-MNIST: the gap and Lemma 1's expression against the width.
#
# These are the settings of Arora, Bartlett, Mianjy and Srebro: 1,600 runs of 30 epochs, which
# needs a GPU. Their lr 0.5 is for a loss averaged over the ten outputs. The loss here is summed
# over them, so the same steps have lr 0.05.
#
# One thing is added: an epoch of warm-up. At width 4096 the first steps at the full lr are
# unstable and kill the units, and the network is left near chance. Remove `warmup` for the paper's
# exact settings.

replicas: 50

model: {kind: cnn, width: 128}

data: {kind: fashion_mnist}         # downloaded once; or give path: FOLDER

noise: {kind: bernoulli}

dynamics: {kind: descent, lr: 0.05, batch_size: 256, epochs: 30, warmup: 1}

record: {points: 7, spacing: linear}

baselines: []                       # p = 0 is plain SGD

sweep:
  model.width: [32, 64, 128, 256, 512, 1024, 2048, 4096]
  noise.p: [0, 0.25, 0.5, 0.75]

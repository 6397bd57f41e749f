# The paper's Figure 2 on all of Fashion-MNIST, at three widths and for ten epochs.
#
# Everything else is as in the paper; these widths need no warm-up. It takes about twenty
# minutes on a CPU.

replicas: 3

model: {kind: cnn, width: 128}

data: {kind: fashion_mnist}         # downloaded once; or give path: FOLDER

noise: {kind: bernoulli}

dynamics: {kind: descent, lr: 0.05, batch_size: 256, epochs: 10}

record: {points: 3, spacing: linear}

baselines: []                       # p = 0 is plain SGD

sweep:
  model.width: [32, 64, 128]
  noise.p: [0, 0.25, 0.5, 0.75]

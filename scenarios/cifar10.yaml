# The paper's Figure 2 on CIFAR-10, with AlexNet.
#
# These are the settings of Arora, Bartlett, Mianjy and Srebro: 1,600 runs of 100 epochs, which
# needs GPUs. Their lr 5 is for a loss averaged over the ten outputs, so it is 0.5 here. They give
# no layers, initialisation or pixel scaling; docs/models.md has ours. With those, lr 0.5 was
# still at chance after a trial of 24 steps. If it stays there, add `warmup` or use lr 0.05.

replicas: 50

model: {kind: alexnet, width: 256}

data: {kind: cifar10}               # downloaded once; or give path: FOLDER

noise: {kind: bernoulli}

dynamics:
  kind: descent
  lr: 0.5
  batch_size: 256
  epochs: 100
  decay: {factor: 0.1, every: 30}

record: {points: 11, spacing: linear}

baselines: []                       # p = 0 is plain SGD

sweep:
  model.width: [32, 64, 128, 256, 512, 1024, 2048, 4096]
  noise.p: [0, 0.25, 0.5, 0.75]

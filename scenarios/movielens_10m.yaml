# The paper's Figure 1 and Table 1: dropout against plain SGD on MovieLens 10M.
#
# These are the settings of Arora, Bartlett, Mianjy and Srebro. It is 1,250 runs of 900 million
# ratings each, so start with --set replicas=2. The table shows their numbers beside the run's.
# The paper leaves some details open. Here: no biases, a random 90/10 split, a mask per example,
# and a standard deviation of sqrt(2 / rows) for each factor.

replicas: 50

model: {kind: matrix_completion, width: 70}

data: {kind: ratings, name: ml-10m, test_fraction: 0.1, center: false}

noise: {kind: bernoulli}

dynamics: {kind: descent, lr: 1, batch_size: 2000, epochs: 100}

record: {points: 101, spacing: linear}  # every epoch, to find plain SGD's best iterate

baselines: [noiseless]              # plain SGD

sweep:
  model.width: [30, 70, 110, 150, 190]
  noise.p: [0.1, 0.2, 0.3, 0.4]

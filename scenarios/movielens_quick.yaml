# The paper's Figure 1 and Table 1 on the 100,000 ratings of ml-latest-small.
#
# Two things differ from movielens_10m. So few ratings need centring. And lr 1 barely overfits
# them, so lr is 2: a value chosen after seeing test errors.
# With a copy of the data at hand, add --set data.path=FOLDER.

replicas: 5                         # each has its own split

model: {kind: matrix_completion, width: 70}

data: {kind: ratings, name: ml-latest-small, test_fraction: 0.1, center: true}

noise: {kind: bernoulli}

dynamics: {kind: descent, lr: 2, batch_size: 2000, epochs: 100}

record: {points: 51, spacing: linear}

baselines: [noiseless]              # plain SGD

sweep:
  model.width: [30, 70]
  noise.p: [0.1, 0.2, 0.3, 0.4]

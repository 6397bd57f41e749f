# The best dropout rate of a soft committee machine that learns online from noisy labels.
#
# The setting is that of Mori and Mignacco, who report a best keep rate of 0.68. Two erf units with
# output weights of 1 learn a teacher of one. They start from zero, and take 5 d steps at lr 0.5 / d,
# each on one fresh example. A mask is 0 or 1, and the loss is measured with the factor 1 - p.
#
# `predicted` solves the equations for many inputs. The figure `keep_rate` shows the final loss
# beside it, with the best keep rate of each.

replicas: 128

model:
  kind: mlp
  width: 2
  activation: erf
  readout: 1
  init: {std: 0}
  teacher: {dim: 300, units: 1, label_noise: 0.3}

noise: {kind: bernoulli, rescale: false}

dynamics: {kind: descent, lr: 0.001666666667, batch_size: 1, steps: 1500}

record: {points: 31, spacing: linear}

baselines: [noiseless, predicted]

sweep:
  noise.p: {from: 0.05, to: 0.55, points: 11}

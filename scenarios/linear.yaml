# Linear regression and a deep linear network, against their closed forms.
#
# Dropout on the inputs is a ridge penalty, u' diag(C) u. Above a linear hidden layer it is
# |f|_C^2 / width instead, which only rescales the least-squares solution. The figure `optimum`
# shows each run beside its closed form.

replicas: 8

model:
  kind: linear
  teacher: &teacher {dim: 6, scale: 3, correlation: 0.6, label_noise: 0.3}
  samples: 100

noise: {kind: bernoulli, per: example}

dynamics: {kind: descent, lr: 0.01, steps: 3000}

record: {points: 41, spacing: linear}

cases:
  noise on the inputs: {}
  deep linear:
    model: {kind: mlp, activation: linear, depth: 2, width: 4, teacher: *teacher, samples: 100}

sweep:
  noise.p: [0.1, 0.3, 0.5, 0.7]

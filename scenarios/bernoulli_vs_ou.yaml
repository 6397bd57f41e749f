# Bernoulli, telegraph and OU dropout at equal variance: memory matters, the law hardly does.
#
# p = 0.2 has the variance p / (1 - p) = 0.25, as sigma = 0.5 has. Telegraph noise is a Bernoulli
# mask that is kept for a time of about 1 / gamma, so it has OU's correlation. Plain Bernoulli
# noise is fresh at each step. It has no gamma, so it runs once and is repeated along that axis.

replicas: 8

model:
  kind: student_teacher
  width: 50
  beta: sqrt_n
  teacher: {angles: [20, 80, 150]}
  init: {std: 0.2}

dynamics: {kind: flow, rate: 1.0, dt: 0.05, duration: 1000}

cases:
  OU: {noise: {kind: ou, sigma: 0.5}}
  telegraph: {noise: {kind: telegraph, p: 0.2}}
  Bernoulli: {noise: {kind: bernoulli, p: 0.2}}

sweep:
  noise.gamma: [0.01, 0.1, 1, 10]

# beta = 1 against beta = sqrt(n), without noise, beside a student that really is lazy.
#
# The figures plot beta * w, in which all students have the same target. The rate n / beta^2 gives
# them the same speed too; without it, beta = 1 only looks different because it is slower.
#
# With all output weights positive, beta = sqrt(n) is beta = 1 from a larger start: its units
# still travel to the teacher's rays. Lazy training needs a zero initial output. Mirrored pairs
# of units give that, and at large beta they fit the teacher while hardly moving.

replicas: 8

model:
  kind: student_teacher
  width: 50
  teacher: {angles: [20, 80, 150]}
  init: {std: 0.2}

dynamics: {kind: flow, dt: 0.05, duration: 1000}

cases:
  beta = 1: {model.beta: 1, dynamics.rate: 50}
  beta = sqrt n: {model.beta: sqrt_n, dynamics.rate: 1}
  lazy, beta = n: {model.beta: 50, model.mirrored: true, dynamics.rate: 0.02}

baselines: []                       # with no noise, they would repeat the runs

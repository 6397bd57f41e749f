# How fast OU dropout equalizes a student's norms, against a prediction with no fitted number.
#
# Each mode of the Hessian, with eigenvalue h, follows noise that is slower than rate * h, and
# so escapes its effect by the factor gamma / (gamma + rate * h). The `rate` analysis measures
# this in an experiment of its own, which starts on the teacher's rays and lasts at most as long
# as the run.

replicas: 16

model:
  kind: student_teacher
  width: 50
  beta: sqrt_n
  teacher: {angles: [20, 80, 150]}

noise: {kind: ou, sigma: 0.125}     # small, as the theory needs

dynamics: {kind: flow, dt: 0.05, duration: 30000}

record: {points: 50}

baselines: []
analyses: [rate]

sweep:
  noise.gamma: [0.01, 0.03, 0.1, 0.3, 1, 3, 10]

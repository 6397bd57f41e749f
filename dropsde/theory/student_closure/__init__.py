"""Predict a ReLU student's whole noisy run from its initial weights, with no fitted number.

The student is f(x) = a sum_j (1 + eta_j) relu(w_j . x) with a = beta / n, the teacher is the mean
of its rows' ReLUs, the inputs are standard Gaussian, and each eta_j has the variance v. In place of
many noise paths, a few moments of each unit are integrated. Their equations are closed by
linearizing the network's response to the noise, which is accurate for a wide student.
"""

from dropsde.theory.student_closure.descent import predict_student_descent
from dropsde.theory.student_closure.flow import predict_student_flow
from dropsde.theory.student_closure.gauss_newton import MAX_STUDENT_WEIGHTS, gauss_newton_modes
from dropsde.theory.student_closure.integration import Schedules, StudentPrediction

__all__ = [
    "MAX_STUDENT_WEIGHTS",
    "Schedules",
    "StudentPrediction",
    "gauss_newton_modes",
    "predict_student_descent",
    "predict_student_flow",
]

"""Objectives: the loss, its gradient and R, which are all that engines and theory see."""

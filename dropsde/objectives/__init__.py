"""Objectives: the loss, its gradient and R, which are all that engines and theory see of a model.

`base.py` and `model.py` hold the two protocols, and `optional.py` what only some objectives offer.
An objective is either a formula (`formula.py`), or a mean of a criterion over examples
(`examples.py`). `places.py` and `sites.py` say where the noise enters it, and `facts.py` what
theory needs to know about its loss.
"""

"""Analyses: each asks one question of the finished runs, and answers with estimates and a verdict.

`base` says what an analysis is, `decision` holds the rule behind the verdicts, `runs` reads the
finished runs, and `suite` runs the analyses. Every other file is one question.
"""

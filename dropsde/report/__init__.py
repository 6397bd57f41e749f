"""All that a reader sees of a run: its answer, the terminal's text, the figures and the pages.

`answer` and `trust` word the records of `dropsde.results`, and `overview` gathers their sentences
for `terminal`, `notebook` and `html`. `figures` draws, and `publish` writes a folder's figures and
report. All of it works from stored results and needs no torch, except for `plan_text`, which
describes a run before it starts.
"""

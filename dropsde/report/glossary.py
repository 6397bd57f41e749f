"""The words of the field and of dropsde that the results use, each with its meaning."""

import re
from collections.abc import Mapping

GLOSSARY = {
    "gamma": "how fast the noise forgets its past, written \N{GREEK SMALL LETTER GAMMA} in "
    "figures. A mask lasts a time of about 1 / gamma",
    "sigma": "the strength of the noise, as its standard deviation, written "
    "\N{GREEK SMALL LETTER SIGMA} in figures",
    "p": "the chance that a unit is dropped",
    "v": "the variance of the noise: sigma^2, or p / (1 - p)",
    "L": "the training loss, with the noise switched off",
    "R": "the explicit regularizer: at fixed weights, the noise adds vR to L on average",
    "cell": "one combination of the swept settings",
    "replica": "one of the independent starts and noise draws, which all cells share",
    "path": "one replica of one cell",
    "snapshot": "a time at which a path is measured",
    "paired": "taken replica by replica, so that the luck of the start cancels",
    "settled": "no longer drifting, so that a longer run would give the same values",
    "slow time": "rate x v x time, or lr x v x steps: the clock on which the noise regularizes",
    "felt": "the share of vR that training feels: 1 under fast noise, and 0 at the crossover",
    "crossover": "the gamma below which the weights have the time to follow the noise, and so "
    "escape most of its effect",
    "e foldings": "how many times a difference shrinks by the factor e within the run",
    "baseline": "a run from the same start, for comparison",
    "noiseless": "the baseline that trains from the same start without noise",
    "averaged": "the baseline that trains on the noise's average, as if gamma were infinite",
    "predicted": "the baseline that theory computes from the start, with no fitted number",
}


def terms_in(text: str, glossary: Mapping[str, str] = GLOSSARY) -> dict[str, str]:
    """Return the entries that a text uses. Only the case of a one-letter symbol matters."""
    text = text.replace("vR", "v R")
    return {
        term: meaning
        for term, meaning in glossary.items()
        if re.search(rf"\b{term}\b" if len(term) == 1 else rf"(?i)\b{re.escape(term)}s?\b", text)
    }

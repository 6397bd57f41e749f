"""The terms that the pages explain, and finding where a page first uses each."""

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
    "implicit": "the baseline that has the noise's jitter without its penalty",
    "jitter": "the scatter of the noisy gradient about its mean, which shakes the weights",
    "predicted": "the baseline that theory computes from the start, with no fitted number",
}


class FirstUses:
    """Hands out the meaning of each term once, for the first text of a page that uses it."""

    def __init__(self, glossary: Mapping[str, str]) -> None:
        self._unused = dict(glossary)

    def __call__(self, *texts: str) -> dict[str, str]:
        """Return the terms in these texts that were not explained yet, with their meanings."""
        text = " ".join(texts).replace("vR", "v R")
        terms = {term: self._unused.pop(term) for term in list(self._unused) if _uses(text, term)}
        # A meaning may need another term, which is then explained with it.
        return terms | (self(*terms.values()) if terms else {})


def _uses(text: str, term: str) -> bool:
    """Tell whether a text has a term or its plural. Only a one-letter symbol's case matters."""
    pattern = rf"\b{term}\b" if len(term) == 1 else rf"(?i)\b{re.escape(term)}s?\b"
    return re.search(pattern, text) is not None

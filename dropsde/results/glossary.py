"""The words of the field and of dropsde that the results use, each with its meaning."""

import re

GLOSSARY = {
    "gamma": "how fast the noise forgets its past: a mask lasts a time of about 1 / gamma",
    "sigma": "the strength of the noise, as its standard deviation",
    "p": "the chance that a unit is dropped",
    "v": "the variance of the noise: sigma^2, or p / (1 - p)",
    "L": "the training loss, with the noise switched off",
    "R": "the explicit regularizer: at fixed weights, the noise adds vR to L on average",
    "cell": "one combination of the swept settings",
    "replica": "one of the independent starts and noise draws, which all cells share",
    "path": "one replica of one cell",
    "slow time": "rate x v x time, or lr x v x steps: the clock on which the noise regularizes",
    "felt": "the share of vR that training feels: 1 under fast noise, and 0 at the crossover",
    "e foldings": "how many times a difference shrinks by the factor e within the run",
    "noiseless": "the baseline that trains from the same start without noise",
    "averaged": "the baseline that trains on the noise's average, as if gamma were infinite",
    "predicted": "the baseline that theory computes from the start, with no fitted number",
}


def terms_in(text: str) -> dict[str, str]:
    """Return the entries that a text uses."""
    text = text.replace("vR", "v R")
    return {
        term: meaning for term, meaning in GLOSSARY.items() if re.search(rf"\b{term}s?\b", text)
    }


def in_words(label: str) -> str:
    """Turn a variable's label into running text, without its TeX and its remark in brackets."""
    return re.sub(r" \(.*\)$|[$\\{}]", "", label)

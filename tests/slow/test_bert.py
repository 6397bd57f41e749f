"""A small BERT from the library `transformers`, trained in the runner as it is."""

import pytest
import torch
from transformers import BertConfig, BertForTokenClassification

import dropsde
from dropsde.noise.minibatches import Minibatches
from tests.helpers import DESCENT, assert_close, last, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
GENERATOR = torch.Generator().manual_seed(0)
MASK = (torch.arange(7) < torch.randint(2, 8, (24, 1), generator=GENERATOR)).long()
INPUTS = {
    "input_ids": torch.randint(1, 30, (24, 7), generator=GENERATOR) * MASK,
    "attention_mask": MASK,
}
LABELS = (INPUTS["input_ids"] % 3).where(MASK == 1, -100)
STEPS, BATCH = 8, 5


def bert(dropout=0.1):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return BertForTokenClassification(BertConfig(vocab_size=30, num_labels=3, **sizes, **dropouts))


def rows(chosen):
    return {name: values[chosen] for name, values in INPUTS.items()}


def in_the_runner(module, **settings):
    data = {"kind": "arrays", "x": rows(slice(18)), "y": LABELS[:18]}
    recipe = {"optimizer": "adamw", "lr": 0.01, "clip": 1, "steps": STEPS, "batch_size": BATCH}
    return run(
        model={"kind": "module", "module": module},
        data=data | {"x_test": rows(slice(18, None)), "y_test": LABELS[18:]},
        criterion="cross_entropy",
        dynamics=DESCENT | recipe,
        record={"points": 2, "weights": True},
        **settings,
    )


@pytest.mark.parametrize("checkpoints", [False, True])
def test_with_its_mask_and_padded_labels_it_follows_a_plain_loop(checkpoints):
    def build():
        model = bert().eval()  # As from_pretrained leaves it.
        if checkpoints:
            model.activation_checkpointing_enable()
        return model

    results, model = in_the_runner(build, noise="none"), bert(0).double()
    optimizer, batches = torch.optim.AdamW(model.parameters(), 0.01), Minibatches(0, [1], 18, BATCH)
    for batch, size in zip(batches.rows(0, STEPS)[0], batches.sizes(0, STEPS), strict=True):
        optimizer.zero_grad()
        model(**rows(batch[:size]), labels=LABELS[batch[:size]]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    with torch.no_grad():
        expected = model.eval()(**rows(slice(18, None)), labels=LABELS[18:])
        rebuilt = dropsde.trained_module(results, replica=1)(**rows(slice(18, None)))
    assert_close(last(results["test_loss"])[1], expected.loss, 1e-8)
    assert_close(rebuilt.logits, expected.logits, 1e-8)


@pytest.mark.parametrize("noise", ["bernoulli", {"kind": "telegraph", "gamma": 0.3}])
def test_an_instance_trains_under_noise_with_its_baselines_and_analyses(noise):
    analyses = ["crossover", "regularizer", "noise"]
    results = in_the_runner(bert(), noise=noise, baselines=["noiseless"], analyses=analyses)
    assert not results.attrs["problems"]
    assert "error" not in [node.attrs["status"] for node in results["analysis"].values()]
    assert (last(results["loss"]) < results["loss"].isel(snapshot=0)).all()
    assert (last(results["loss"]) != last(results["noiseless/loss"])).all()

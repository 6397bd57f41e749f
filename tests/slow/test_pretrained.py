"""distilgpt2, from the library `transformers`."""

import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import dropsde
from tests.helpers import DESCENT, last, run

NAME = "distilbert/distilgpt2"
TOKENS = torch.randint(200, (4, 2, 9), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def pretrained():
    try:
        return AutoModelForCausalLM.from_pretrained(NAME)
    except OSError as error:
        with warnings.catch_warnings(action="always"):
            message = f"{NAME} could not be downloaded, so random weights stand in: {error}"
            warnings.warn(message, stacklevel=1)
        return GPT2LMHeadModel(GPT2Config(n_layer=6))


def tiny(**settings):
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "vocab_size": 200, "n_positions": 9}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings))


def with_noise(model, kind="telegraph"):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    dropsde.replace_dropout(model.train(), kind, gamma=0.3, optimizer=optimizer)
    return model, optimizer


def train(model, optimizer, batches):
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_distilgpt2_trains_is_saved_and_resumes_to_the_same_bits(tmp_path, capsys):
    model = pretrained().eval().requires_grad_(False)
    plain = model(TOKENS[0]).logits
    model, optimizer = with_noise(model.requires_grad_())
    assert torch.equal(model.eval()(TOKENS[0]).logits, plain)
    noisy = model.train()(TOKENS[0]).logits
    assert not torch.allclose(noisy, plain)
    assert torch.equal(model(TOKENS[0]).logits, noisy)
    assert "transformer.h.5.attn calls" in capsys.readouterr().out

    train(model, optimizer, TOKENS[:2])
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    expected = train(model, optimizer, TOKENS[2:])
    del optimizer

    resumed, optimizer = with_noise(AutoModelForCausalLM.from_pretrained(tmp_path))
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    assert train(resumed, optimizer, TOKENS[2:]) == expected
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_librarys_own_checkpointing_changes_nothing(attention):
    losses = []
    for saves_memory in (False, True):
        torch.manual_seed(0)
        model, optimizer = with_noise(tiny(attn_implementation=attention), "ou")
        if saves_memory:
            model.activation_checkpointing_enable()
        losses.append(train(model, optimizer, TOKENS))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_bernoulli_changes_no_bit(attention):
    losses = []
    for is_replaced in (False, True):
        torch.manual_seed(0)
        model = tiny(attn_implementation=attention)
        if is_replaced:
            dropsde.replace_dropout(model, "bernoulli")
        losses.append(train(model, torch.optim.SGD(model.parameters(), 0.1), TOKENS))
    assert losses[0] == losses[1]


def test_the_runner_takes_it_as_it_is():
    results = run(
        model={"kind": "module", "module": tiny},
        data={"kind": "arrays", "x": TOKENS[:, 0, :-1], "y": TOKENS[:, 0, 1:]},
        criterion="cross_entropy",
        noise={"kind": "telegraph", "gamma": 0.1},
        dynamics=DESCENT | {"steps": 5},
        record={"points": 2},
        replicas=1,
    )
    assert last(results["loss"]) < results["loss"][0, 0]
    assert (results["noisy_loss"] != results["loss"]).all()

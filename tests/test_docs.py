"""The manual's reference against the code, and the architecture page's extensions."""

import json
import re
import sys
import types
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
import torch

import dropsde
from dropsde import catalog, registry
from dropsde.registry import ANALYSES
from dropsde.report.glossary import GLOSSARY
from dropsde.scenario.loading import BUNDLED_FOLDER, descriptions
from dropsde.scenario.schema import all_settings
from dropsde.scenario.settings import Family
from dropsde.scenario.yaml_text import Document
from tests.helpers import DESCENT, FLOW, OU, assert_close, command, last, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8") for name in names)


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def assert_sound(results):
    assert not results.attrs["problems"]
    assert results["loss"].isel(snapshot=1).notnull().all()
    verdicts = [each.attrs["verdict"] for each in results["analysis"].children.values()]
    assert not [verdict for verdict in verdicts if verdict.startswith("Could not")]


@pytest.fixture
def extended(monkeypatch):
    """Adds every kind that the architecture page shows, just as it says."""
    for table in vars(registry).values():
        if isinstance(table, registry.Registry):
            monkeypatch.setattr(table, "entries", dict(table.entries))
    text = text_of("architecture")
    for _, code in blocks(text):
        module = types.ModuleType(code.split()[1].removesuffix(".py").replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(code, vars(module))
    with mock.patch.dict(registry.MODELS), mock.patch.dict(registry.CRITERIA):
        for entry in re.findall(r"Its entry is `(.*?)`", text):
            exec(entry, vars(catalog).copy())
        yield


@pytest.mark.usefixtures("extended")
def test_a_place_a_criterion_and_an_optimizer_can_be_added_by_the_architecture_page():
    x = torch.linspace(-1, 1, 12).double().view(6, 2)
    module = torch.nn.Linear(2, 1).double()
    settings = {
        "model": {"kind": "module", "module": module},
        "data": {"kind": "arrays", "x": x, "y": x[:, :1].square(), "test_fraction": 0},
        "criterion": "log_cosh",
        "dynamics": DESCENT | {"optimizer": "adagrad"},
        "noise": OU | {"at": "first_layer"},
    }
    results = run(**settings, baselines=["noiseless"], analyses=list(ANALYSES))
    assert_sound(results)
    assert results["loss"].equals(run(**settings | {"noise": OU | {"at": "weights"}})["loss"])
    optimizer = torch.optim.Adagrad(module.parameters(), 0.05, eps=1e-8)
    for _ in range(40):
        optimizer.zero_grad()
        (module(x) - x[:, :1].square()).cosh().log().mean().backward()
        optimizer.step()
    assert_close(last(results["noiseless/position"])[0, :2], module.weight[0].detach())


@pytest.mark.usefixtures("extended")
def test_a_model_and_a_noise_can_be_added_by_the_architecture_page():
    settings = {"model": {"kind": "product", "width": 3}, "dynamics": FLOW | {"duration": 5}}
    uniform = run(
        **settings,
        noise={"kind": "uniform", "sigma": 0.3, "gamma": 0.5},
        baselines=["katzenberger"],
        analyses=list(ANALYSES),
    )
    assert_sound(uniform)
    assert last(uniform["katzenberger/loss"]).max() < 1e-12
    masked = run(
        **settings, noise={"kind": "telegraph", "p": 0.1, "gamma": 0.5}, baselines=["limit"]
    )
    assert last(masked["limit/loss"]).max() < 1e-12


def test_the_reference_has_every_key_default_and_variable_and_no_others():
    text = text_of("scenarios", "models", "data", "own-model")
    known = set()
    for settings in all_settings():
        known |= {*settings.model_fields, *getattr(settings, "measurements", ())}
        known |= set(settings.kinds) if issubclass(settings, Family) else set()
        for key, field in settings.model_fields.items():
            if isinstance(default := field.default, bool | int | float | str):
                shown = f"{default:g}" if isinstance(default, float) else str(default).lower()
                assert re.search(rf"^\| `{key}` \|[^|]*\b{shown}\b", text, re.MULTILINE), (
                    key,
                    shown,
                )
    assert not [
        name for name in known if not re.search(rf"`(kind: )?{name}`|## .*\b{name}\b", text)
    ]
    first_columns = " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_columns)) <= known | set(registry.PLACES)
    assert all(f"`theory.{name}" in text_of("python") for name in dropsde.theory.__all__)
    assert all(f"| `{name}` |" in text_of("analyses") for name in ANALYSES)
    assert all(f"| `{name}" in text_of("python") for name in dropsde.__all__)
    assert all(f"`{name}`" in text_of("reproductions") for name in descriptions())


def test_every_key_has_a_description_in_the_schema():
    described = {}

    def note(part):
        for key, each in part.get("properties", {}).items():
            described[key, *part["properties"]] = each.get("description", "")
        return part

    json.loads(command("schema").stdout, object_hook=note)
    assert len(described) > 100
    assert not [key for key, text in described.items() if not text.endswith(".")]


def test_the_glossary_page_has_the_reports_words():
    assert all(f"| {term} |" in text_of("glossary") for term in GLOSSARY)


def test_the_schema_takes_every_bundled_scenario_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(command("schema").stdout))
    for path in BUNDLED_FOLDER.glob("*.yaml"):
        validator.validate(Document(path.read_bytes(), "").value)
    for noise in ({"kind": "ou", "gama": 1}, {"kind": "bernoulli", "p": 1}, {"kind": "uo"}):
        assert not validator.is_valid({"noise": noise})

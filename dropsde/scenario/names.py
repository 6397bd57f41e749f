"""Keeping the names of axes and of users' measurements apart from those that results use."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from dropsde.errors import ScenarioError
from dropsde.registry import BASELINES
from dropsde.scenario.cell import Cell
from dropsde.scenario.measurements import on_request

# Dimensions that every variable of the results has, or gets on its way to a table or a figure.
_DIMENSIONS = "case replica snapshot time page_row page_column quantity stretch"
_STORED_BESIDE = "analysis declined fault flag target_mean target_column"
# A cell's arrays go to numpy.savez as keywords, and these are that function's own.
_KEYWORDS_OF_SAVEZ = "file allow_pickle"
# The columns of summary.csv and of comparison.csv that are not named after a variable.
_COLUMNS = "replicas tail_from first second difference"
_KEYWORDS_OF_TRAINED_MODULE = "results baseline allow_code"
# The variables and dimensions that analyses store.
_IN_ANALYSES = """
    applies autocorrelation best_iterate bound change curvatures curve_gamma decay_rate deviation
    e_foldings eigenvalue error_of_ratio excess felt felt_curve flat gap high holds hypothesis lag
    lag_time last_iterate lost_to_rounding low mean measured noise_variance only optimum
    path_step path_time path_unit process process_kind process_path progress
    ratio_to_theory run sampled settled share_of_run
    shift_over_error slow_times spectrum spectrum_rate stage stage_time standard_error standing
    law_distance test_rmse value
"""
_OWN_DIMENSION, _INTERVAL = r"(.+)_axis\d+", r"(.+)_(?:mean|low|high)"
# Columns, and variables of analyses, that are named after a quantity or a baseline.
_DERIVED = re.compile(
    r"(tail|distance_to|miss_of|progress_of)_.+|.+_(mean|low|high|diverged|flagged|replicas)"
    r"|(loss|regularizer|objective|weights)_(drift|shift)"
)


def dimension_names(keys: Iterable[str], cells: Collection[Cell]) -> dict[str, str]:
    """Name each swept key's dimension: by the key's last part, or in full if that is taken."""
    words = f"{_COLUMNS} {_KEYWORDS_OF_TRAINED_MODULE} {_IN_ANALYSES}".split()
    taken = _built_in_names(cells) | {*words, *_measurement_names(cells)}
    last_parts = {key: key.rpartition(".")[2] for key in keys}
    full_names = {key: key.replace(".", "_") for key in last_parts if "." in key}
    uses = Counter([*last_parts.values(), *full_names.values(), *taken])
    return {
        key: full_names.get(key, key) if uses[name] > 1 or _DERIVED.fullmatch(name) else name
        for key, name in last_parts.items()
    }


def refuse_clashing_names(dimensions: Mapping[str, str], cells: Collection[Cell]) -> None:
    """Raise an error if two things would be stored, or tabulated, under one name.

    `dimensions` has the name of each swept key's dimension.
    """
    names, built_in = _measurement_names(cells), _built_in_names(cells)
    taken = built_in | {*dimensions.values(), *_KEYWORDS_OF_SAVEZ.split()}
    variables = {*names, *(name for cell in cells for name in cell.model.measurements)}
    variables.update(_requested_names(cells))
    # summary.csv has columns such as averaged_loss_mean and tail_loss_minus_averaged_mean.
    roles = "|".join(BASELINES)
    prefixed = rf"(?:{roles}|tail)_(.+)", rf"tail_(.+)_minus_(?:{roles})"
    for name in names:
        key = f"record.measure.{name}"
        if name in taken:
            raise ScenarioError("the results already use this name. Choose another.", key)
        if other := _variable_behind(name, variables, _OWN_DIMENSION, *prefixed):
            problem = f"the results derive this name from {other}. Choose another."
            raise ScenarioError(problem, key)
    keys_by_name: dict[str, str] = {}
    for key, name in dimensions.items():
        if (other := keys_by_name.setdefault(name, key)) != key:
            problem = f"this axis and that of {other} would both be called {name}. Rename one."
            raise ScenarioError(problem, f"sweep.{key}")
        if other := _variable_behind(name, names, _OWN_DIMENSION, _INTERVAL):
            problem = f"the results derive the name {name} from the measurement {other}."
            raise ScenarioError(f"{problem} Rename that.", f"sweep.{key}")


def _variable_behind(name: str, variables: Collection[str], *patterns: str) -> str | None:
    """Return the variable from which one of the patterns derives this name, if there is one."""
    matches = filter(None, (re.fullmatch(pattern, name) for pattern in patterns))
    return next((match[1] for match in matches if match[1] in variables), None)


def _measurement_names(cells: Collection[Cell]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.record.functions))


def _requested_names(cells: Collection[Cell]) -> list[str]:
    return list(on_request({word for cell in cells for word in cell.record.words}))


def _built_in_names(cells: Collection[Cell]) -> set[str]:
    """Return the variables, dimensions and groups that these cells' results may have."""
    models = {type(cell.model): cell.model for cell in cells}.values()
    names = {name for model in models for name in model.result_names}
    names.update(_requested_names(cells))
    return names | {*_DIMENSIONS.split(), *_STORED_BESIDE.split(), *BASELINES}

import importlib
import itertools
import sys

import pytest

import dropsde
from dropsde.simd import cache
from dropsde.simd.kernel import kernel

HEAD = "from numba.extending import register_jitable\n"
SOURCES = {
    "top": "from dropsde.middle import middle\ndef top(x): return middle(x)",
    "middle": "from dropsde import (\nlow)\n"
    "@register_jitable\ndef middle(x): return low.low(x) + 1",
    "low": "@register_jitable\ndef low(x): return 2 * x",
    "unrelated": "",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give a function that replaces some files, and loads their kernel as a new process would."""
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(dropsde, "__path__", [*dropsde.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def forget():
        for name in SOURCES:
            sys.modules.pop(f"dropsde.{name}", None)
            vars(dropsde).pop(name, None)

    def install(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(HEAD + source)
        forget()
        cache._read.cache_clear()
        importlib.invalidate_caches()
        return kernel(importlib.import_module("dropsde.top").top)

    yield install
    forget()


def result_and_hits(compiled):
    return compiled(10), compiled.stats.cache_hits.total()


def test_an_upgrade_of_any_file_that_a_kernel_calls_compiles_it_anew(install, tmp_path):
    assert result_and_hits(install(**SOURCES)) == (21, 0)
    assert result_and_hits(install(unrelated="x = 1")) == (21, 1)
    assert result_and_hits(install(low=SOURCES["low"].replace("2", "3"))) == (31, 0)
    assert result_and_hits(install()) == (31, 1)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_a_process_that_still_runs_the_old_code_leaves_none_for_the_new(install):
    old = install(**SOURCES)
    install(low=SOURCES["low"].replace("2", "3"))
    assert result_and_hits(old) == (21, 0)
    assert result_and_hits(install()) == (31, 0)


@pytest.mark.parametrize("lost", [slice(100, None), slice(1500, 1508)])
def test_a_damaged_file_is_compiled_anew(install, tmp_path, lost):
    install(**SOURCES)(10)
    (file,) = tmp_path.rglob("*.nbc")
    content = bytearray(file.read_bytes())
    content[lost] = b"damaged!"
    file.write_bytes(content)
    assert result_and_hits(install()) == (21, 0)


def test_kernels_made_around_different_functions_get_different_symbols(tmp_path, monkeypatch):
    """Two processes number their functions alike, and a third may load the kernels of both."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def symbol_around(owner):
        monkeypatch.setattr("numba.core.bytecode.FunctionIdentity._unique_ids", itertools.count())
        compiled = kernel(lambda x: x, owner)
        compiled(1)
        return next(iter(compiled.overloads.values())).fndesc.mangled_name

    assert symbol_around(result_and_hits) != symbol_around(kernel)

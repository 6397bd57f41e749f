"""No two modules need each other, not even for their annotations or inside a function."""

import graphlib

import grimp


def test_no_import_runs_in_a_circle():
    graph = grimp.build_graph("dropsde", exclude_type_checking_imports=False, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "dropsde.pipeline" in imports["dropsde.api"]
    graphlib.TopologicalSorter(imports).prepare()

"""The layers are import-linter's to check. It does not look for a cycle inside one."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions count, and those for the type checker do not."""
    graph = grimp.build_graph("llamafit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(TopologicalSorter(imports).static_order())  # a CycleError names the modules
    assert in_order.index("llamafit.errors") < in_order.index("llamafit.api")

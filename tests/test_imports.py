"""import-linter holds the layers. Its contract against cycles is about packages, so modules are checked here."""

import graphlib

import grimp


def test_no_import_cycle_between_modules():
    """Imports under TYPE_CHECKING and inside functions count too."""
    graph = grimp.build_graph("affseg", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A cycle raises an error that lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("affseg.geometry") < order.index("affseg.cli.main")

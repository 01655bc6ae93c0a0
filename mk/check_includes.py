"""Fails if the `#include` lines under native/ form a cycle, or one names a layer that is not below its own.

As in import-linter's `acyclic_siblings`, the children of each directory must be acyclic. A child is a
subdirectory, or a header with its source file.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

NATIVE_DIRECTORY = Path(__file__).parents[1] / "native"
# The launcher reaches the mock only through ACL's function table, so neither includes the other.
ALLOWED_DEPENDENCIES = {
    "bindings": {"communicator", "launcher", "moe", "reduction", "support"},
    "communicator": {"launcher", "reduction", "support"},
    "launcher": {"support"},
    "host_kernels": {"mock_acl", "reduction", "support"},
    "mock_acl": {"support"},
    "moe": {"reduction", "support"},
    "reduction": {"support"},
    "support": set(),
}


def list_includes() -> Iterator[tuple[Path, Path]]:
    for path in sorted([*NATIVE_DIRECTORY.rglob("*.h"), *NATIVE_DIRECTORY.rglob("*.cpp")]):
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            if (NATIVE_DIRECTORY / header).exists():
                yield path.relative_to(NATIVE_DIRECTORY), Path(header)


def find_violations() -> Iterator[str]:
    sibling_graphs: defaultdict[Path, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for source, header in list_includes():
        layer = source.parts[0]
        if header.parts[0] not in {layer, *ALLOWED_DEPENDENCIES[layer]}:
            yield f"native/{source} includes {header}, but {layer} may not depend on {header.parts[0]}"
        pairs = zip(source.with_suffix("").parts, header.with_suffix("").parts, strict=False)
        for depth, (importer, imported) in enumerate(pairs):
            if importer != imported:
                sibling_graphs[Path("native", *source.parts[:depth])][imported].add(importer)
                break
    for directory, graph in sibling_graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"include cycle in {directory}: {' -> '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations()) or None)

"""Fails if modules of a crate import each other in a circle.

Modules with one parent are compared, each with all that is inside it. A module may use its parent's
items. A name that a module only re-exports counts for the module that defines it. Tests are left out.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Name = tuple[str, ...]


def modules_of(source: Path) -> dict[Name, str]:
    """Each module's code, without comments and tests."""
    modules = {}
    for file in source.rglob("*.rs"):
        name = file.relative_to(source).with_suffix("").parts
        if "tests" not in name:
            code = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0]
            modules[name[:-1] if name[-1] in ("lib", "main", "mod") else name] = re.sub(r"//.*", "", code)
    return modules


def flattened(tree: str) -> Iterator[tuple[Name, str]]:
    """Each path in a `use` tree, and the name that it is given."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = (group[1] + item.strip() for item in group[2].split(",") if item.strip())
        tree = tree.replace(group[0], ",".join(items), 1)
    for item in tree.split(","):
        path, _, alias = item.strip().partition(" as ")
        name = tuple(path.removesuffix("::self").split("::"))
        yield name, alias or name[-1]


def absolute(path: Name, module: Name) -> Name:
    if path[0] == "crate":
        return path[1:]
    while path and path[0] in ("self", "super"):
        path, module = path[1:], module if path[0] == "self" else module[:-1]
    return module + path


def circles(modules: dict[Name, str]) -> Iterator[list[Name]]:
    imported: dict[Name, Name] = {}
    used: list[tuple[Name, Name]] = []
    for module, code in modules.items():
        for tree in re.findall(r"\buse ([^;]+);", code):
            for path, alias in flattened(tree):
                imported[(*module, alias)] = absolute(path, module)
                used.append((module, absolute(path, module)))
        for inline in re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code)):
            used.append((module, absolute(tuple(inline.split("::")), module)))

    def owner(path: Name) -> Name:
        depth = max(depth for depth in range(len(path) + 1) if path[:depth] in modules)
        target = imported.get(path[: depth + 1], path)
        return path[:depth] if target == path or target[:-1] == path[:depth] else owner(target)

    graphs: dict[Name, dict[Name, set[Name]]] = defaultdict(lambda: defaultdict(set))
    for module, path in used:
        other = owner(path)
        for depth, (ours, theirs) in enumerate(zip(module, other, strict=False)):
            if ours != theirs:
                graphs[module[:depth]][module[: depth + 1]].add(other[: depth + 1])
                break
    for graph in graphs.values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield error.args[1][::-1]


def main() -> None:
    root = Path(__file__).resolve().parent.parent
    manifests = sorted([*root.glob("*/Cargo.toml"), *root.glob("*/*/Cargo.toml")])
    found = [
        f"{manifest.parent.relative_to(root)}: {' -> '.join('::'.join(name) for name in circle)}"
        for manifest in manifests
        for circle in circles(modules_of(manifest.parent / "src"))
    ]
    if found:
        sys.exit("These modules import each other in a circle:\n" + "\n".join(found))
    print(f"The modules of {len(manifests)} crates have no circle of imports.")


if __name__ == "__main__":
    main()

"""Rules on the source that no linter checks."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_class_name_is_used_twice():
    places = defaultdict(list)
    for path in [*ROOT.glob("rmacore/**/*.py"), *ROOT.glob("backends/**/*.py")]:
        # The conformance cases are tests.
        if path.parent.name != "cases":
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ClassDef):
                    places[node.name].append(str(path.relative_to(ROOT)))
    assert places["Team"] == ["rmacore/_team/team.py"]
    repeated = {name: paths for name, paths in places.items() if len(paths) > 1}
    assert repeated == {}

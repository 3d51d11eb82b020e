"""Print the dependencies, each pinned to the oldest version that pyproject.toml allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
print(*(each.replace(">=", "==") for each in project["dependencies"]), sep="\n")

"""Prints pip constraints that hold each requirement of pyproject.toml to its lower bound, for make test-oldest."""

import itertools
import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in itertools.chain(project["dependencies"], *project["optional-dependencies"].values()):
    if bound := re.match(r"([\w.-]+).*?>=([\w.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")

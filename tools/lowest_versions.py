"""Prints the lowest versions that pyproject.toml allows, for pip: of the dependencies, or of the extras given."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
of_extras = [requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra]]
for requirement in of_extras or project["dependencies"]:
    print(re.sub(r">=([^,]+).*", r"==\1", requirement))

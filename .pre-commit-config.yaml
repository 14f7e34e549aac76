# The tools come from .venv (make lint creates it), so that they are the versions that CI uses.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: imports, name: import-linter, entry: .venv/bin/lint-imports, language: system, pass_filenames: false, files: ^detfit/}

# The hooks use the tools in .venv, so that they agree with CI. Enable them: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, language: system, entry: .venv/bin/ruff check --fix --force-exclude, types: [python]}
      - {id: format, name: format, language: system, entry: .venv/bin/ruff format --force-exclude, types: [python]}
      - {id: mypy, name: mypy, language: system, entry: .venv/bin/mypy, types: [python], pass_filenames: false}
      - {id: imports, name: imports, language: system, entry: .venv/bin/lint-imports, types: [python], pass_filenames: false}

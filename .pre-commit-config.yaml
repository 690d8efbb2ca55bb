# ruff is the tests' own, so the two never disagree: run `scripts/test.sh fast` once first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv-test/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv-test/bin/ruff format
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: shellcheck --external-sources
        language: system
        types: [shell]
        exclude: ^entrypoint/sparkserve/image/steps/
      # The bytes of these are in the image's fingerprint, so their directives are given here.
      - id: shellcheck-steps
        name: shellcheck, the image's steps
        entry: shellcheck --shell=bash --exclude=SC2001
        language: system
        types: [shell]
        files: ^entrypoint/sparkserve/image/steps/

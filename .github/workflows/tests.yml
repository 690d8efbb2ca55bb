# docs/testing.md describes the tiers.
name: Tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref_name != github.event.repository.default_branch }}

jobs:
  fast:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # Other people's recipes are not in the repository. In CI a skip of their tests would fail, so they are left out.
      - name: Lint and the fast tier, without the public recipes
        run: scripts/test.sh fast -m "not public_recipes"
      - name: pre-commit, with shellcheck
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y pre-commit shellcheck
          pre-commit run --all-files --show-diff-on-failure

  # The rest of the default tier after a merge; the slow tier weekly and on request.
  heavy:
    needs: fast
    if: >-
      github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' ||
      (github.event_name == 'push' && github.ref_name == github.event.repository.default_branch)
    name: ${{ github.event_name == 'push' && 'default' || 'slow' }}
    # The default tier needs 23 GB of disk and the slow one 60 GB. The variable names a larger runner.
    runs-on: ${{ vars.HEAVY_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    env:
      TIER: ${{ github.event_name == 'push' && 'rest' || 'slow' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Free disk space
        if: runner.environment == 'github-hosted'
        run: |
          sudo rm -rf /usr/share/dotnet /usr/share/swift /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache
          df -h /
      # The cluster tests need root.
      - name: Test
        run: sudo -H env CI=true scripts/test.sh "$TIER" --yes --durations=15

name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    # The real cases are not in the repository (docs/benchmark.md). The variable LUNGREG_DATA names their directory
    # on the runner that CI_RUNNER selects.
    runs-on: ${{ vars.CI_RUNNER || 'ubuntu-latest' }}
    # Code from a fork does not run beside those data.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    timeout-minutes: 30
    env:
      LUNGREG_DATA: ${{ vars.LUNGREG_DATA }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last is the default
            3.12
            3.15
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports
          path: |
            build/coverage
            build/manual
            build/screenshots

name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * *"

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      OVSWAP_TEST_CACHE: ${{ github.workspace }}/.test_cache
      TIER: ${{ github.event_name == 'schedule' && 'all' || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: .test_cache
          key: models-${{ matrix.os }}-${{ hashFiles('constraints.txt', 'tests/support/**/*.py') }}
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y espeak-ng libsimde-dev && bash .ci/run ${{ env.TIER }}
      - if: runner.os == 'Windows'
        run: python run.py test ${{ env.TIER }}

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # The real data is not in the repository. Where a runner has it, set CTCKIT_TEST_DATA and remove this.
          CTCKIT_TEST_WITHOUT_DATA: "1"

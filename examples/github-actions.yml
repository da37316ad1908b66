# For a kernel's repository: save it as .github/workflows/checksame.yml.
# It takes the backends from [tool.checksame] in pyproject.toml, and checksame from requirements-test.txt.
name: checksame

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -r requirements-test.txt
      - run: pytest --checksame --checksame-device=cpu --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: checksame-cpu
          path: |
            junit.xml
            failures/

  gpu:
    # Code from forks stays off your own machines.
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu] # the labels of your runner
    timeout-minutes: 120
    env:
      PROFILE: ${{ github.event_name == 'schedule' && 'nightly' || 'quick' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements-test.txt pytest-xdist
      - run: pytest --checksame --checksame-require --checksame-profile="$PROFILE" -n auto --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: checksame-gpu
          path: |
            junit.xml
            failures/

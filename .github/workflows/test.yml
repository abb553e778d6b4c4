name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-lowest]
    runs-on: ubuntu-latest
    container: python:3.14-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: >-
          apt-get update -qq && apt-get install -y -qq --no-install-recommends
          default-jre-headless maven prometheus prometheus-alertmanager chromium fonts-dejavu-core
      # The public data sets and Docker Compose are not in this container. With CI unset, their tests may skip.
      - run: env -u CI make ${{ matrix.target }}

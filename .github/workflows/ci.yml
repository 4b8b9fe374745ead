name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # a test builds the last release

      # With this base present, compat/image.sh does not need debootstrap.
      - run: docker pull debian:trixie-slim

      # .ci/run installs Debian 12's servers, so it runs in a Debian container. That container uses
      # the runner's Docker and network, to start Debian 13's servers and reach them on 127.0.0.1.
      # A job's "container" setting cannot use the runner's network.
      - run: >
          docker run --rm --init --shm-size 4g --network host --env CI
          --volume /var/run/docker.sock:/var/run/docker.sock
          --volume /usr/bin/docker:/usr/bin/docker:ro
          --volume "$PWD:/src" --workdir /src golang:1.26-bookworm
          sh -c 'git config --global safe.directory /src && .ci/run'

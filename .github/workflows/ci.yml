# The same make targets as .ci/run, side by side. Tests that need the real data sets or KubeRay's CRDs skip here.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets: [lint docs, test, test-slow, install-ffcv install-turbojpeg test-integration]
    defaults:
      run:
        shell: bash -el {0} # a login shell, which has the servers below on its path
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the servers of the integration tests
        if: contains(matrix.targets, 'test-integration')
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: servers
          create-args: postgresql seaweedfs etcd kubernetes-server kubernetes-client kustomize openssl
      - name: Let the integration tests make hosts of their own, as network namespaces
        if: contains(matrix.targets, 'test-integration')
        run: |
          command -v ip || sudo apt-get install --yes iproute2
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make PYTHON=${{ steps.python.outputs.python-path }} CONDA="${MAMBA_EXE:-micromamba}" ${{ matrix.targets }}
        env:
          CBM_BROWSER: /usr/bin/google-chrome

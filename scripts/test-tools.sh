#!/bin/sh
# Installs the outside programs that tests compare with into the folder $1. A test whose program is missing is
# skipped, or fails where CI is set.
set -e
if command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$1/conda" --channel conda-forge --override-channels shellcheck docker-compose
  mkdir -p "$1/bin"
  ln -sf ../conda/bin/shellcheck ../conda/bin/docker-compose "$1/bin"
else
  echo "note: without micromamba, tests use shellcheck and docker-compose only if they are on PATH." >&2
fi
if ! command -v systemd-analyze >/dev/null && [ -n "$CI" ] && [ "$(id -u)" = 0 ]; then
  apt-get update -qq && apt-get install -qq --yes --no-install-recommends systemd
fi

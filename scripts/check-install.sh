#!/bin/sh
# Installs the last commit as users do, outside the checkout, and serves a tiny model from each install.
# Usage: check-install.sh DEV_PYTHON [PYTHON...]
# Each PYTHON tries the routes in $ROUTES: `wheel`, which is built from the sdist, and `git`.
set -eu
dev_python=$1
shift
[ $# -gt 0 ] || set -- "$dev_python"
checkout=$PWD
work=$(mktemp -d)
export KTCTL_HOME="$work/home" HF_HOME="$work/hub" HF_HUB_OFFLINE=1

clean_up() {
  [ ! -x "$work/env/bin/ktctl" ] || "$work/env/bin/ktctl" down tiny >/dev/null 2>&1 || true
  rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 130' INT TERM

uv() { "$dev_python" -m uv --quiet "$@"; }
ktctl() { "$work/env/bin/ktctl" "$@"; }

# The package must hold the tracked files of its three folders and the kernels: no more and no less.
check_files() {
  {
    git -C "$work/source" ls-files ktctl profiles templates | sed 's|^ktctl/||'
    env/bin/python -c 'import sysconfig; print("_kernels" + sysconfig.get_config_var("EXT_SUFFIX"))'
  } | sort >expected
  (cd env/lib/python*/site-packages/ktctl && find . -name __pycache__ -prune -o -type f -printf '%P\n') |
    sort | diff expected -
}

check_commands() {
  rm -rf "$KTCTL_HOME" ./*.yaml ./*.lock
  ktctl models >/dev/null
  ktctl init --yes -o recommended.yaml
  ktctl init --yes --model tiny
  port=$(env/bin/python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  printf 'verify: {known_answer: false}\nserver: {port: %s}\n' "$port" >>tiny.yaml
  ktctl up tiny.yaml -d
  ktctl down tiny
  for format in shell systemd compose kubernetes; do
    ktctl export recommended.yaml --to $format >/dev/null
  done
}

git clone --quiet "$checkout" "$work/source"
"$dev_python" -c 'import pathlib, sys; from tests.support.checkpoints import write_checkpoint
write_checkpoint(pathlib.Path(sys.argv[1]))' "$work/tiny"
cd "$work"
uv build --sdist --python "$dev_python" --out-dir dist source

for python; do
  for route in ${ROUTES:-wheel git}; do
    echo "== $route, $("$python" --version)"
    rm -rf env dist/*.whl
    uv venv --python "$python" env
    if [ "$route" = wheel ]; then
      uv build --wheel --python "$python" --out-dir dist dist/*.tar.gz
      uv pip install --python env dist/*.whl
    else
      uv pip install --python env --refresh-package ktctl "git+file://$work/source"
    fi
    check_files
    check_commands
  done
done
echo "Every install works."

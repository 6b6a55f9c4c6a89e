#!/bin/sh
# Prints a Python that can build ktctl, or names the packages that are missing. PYTHON and CXX choose by hand.

# missing WHAT DEBIAN FEDORA ARCH
missing() {
  if command -v apt-get >/dev/null; then
    install="sudo apt-get install $2"
  elif command -v dnf >/dev/null; then
    install="sudo dnf install $3"
  elif command -v pacman >/dev/null; then
    install="sudo pacman -S $4"
  else
    install="install your system's package for $2"
  fi
  printf 'error: ktctl needs %s.\n  fix: %s\n' "$1" "$install" >&2
  failed=yes
}

find_python() {
  [ -n "$PYTHON" ] && set -- "$PYTHON"
  for candidate; do
    "$candidate" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null && return
  done
}

failed=
if python=$(find_python python3 python3.14 python3.13 python3.12 python3.11); then
  name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
  "$python" -c 'import ensurepip, venv' 2>/dev/null || missing "Python's venv module" "$name-venv" "$name" python
  [ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
    missing "Python's headers" "$name-dev" "$name-devel" python
else
  missing "Python 3.11 or later" "python3.11 python3.11-venv python3.11-dev" python3.11-devel python
fi

printf '#include <atomic>\nvoid wake(std::atomic<int>& a) { a.notify_all(); }\n' |
  ${CXX:-c++} -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
  missing "a C++20 compiler (GCC 11, Clang 14 or later)" g++ gcc-c++ gcc

[ -z "$failed" ] && echo "$python"

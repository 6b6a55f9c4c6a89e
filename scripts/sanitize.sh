#!/bin/sh
# Runs the kernel tests under a sanitizer: sanitize.sh PYTHON address|undefined|thread
set -e
python=$1 sanitizer=$2 build=$PWD/build/sanitize-$2
case $sanitizer in
  address) runtime=libasan.so ;;
  undefined) runtime=libubsan.so ;;
  thread) runtime=libtsan.so ;;
esac
PATH=$(dirname "$python"):$PATH
cmake -S kernels -B "$build" -DPython_EXECUTABLE="$python" -DKTCTL_SANITIZE="$sanitizer"
cmake --build "$build" --parallel "$(nproc)"

# Python is not linked with the runtime, nor with libstdc++, whose exceptions the runtime must intercept.
preload="$(${CXX:-c++} -print-file-name="$runtime") $(${CXX:-c++} -print-file-name=libstdc++.so)"
# The sanitizers' fixed address ranges collide with the address randomization of newer kernels.
setarch "$(uname -m)" --addr-no-randomize env LD_PRELOAD="$preload" OPENBLAS_NUM_THREADS=1 \
  ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 KTCTL_TEST_KERNELS="$build" \
  "$python" -m pytest -q --capture=sys tests/kernels

"""`make sanitize-*` names a folder whose build takes the place of the installed kernels."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import ktctl

if build := os.environ.get("KTCTL_TEST_KERNELS"):
    spec = PathFinder.find_spec("ktctl._kernels", [build])
    ktctl._kernels = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(ktctl._kernels)

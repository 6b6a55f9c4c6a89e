import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from ktctl.model import catalogue
from tests.support.cli import ktctl
from tests.support.machines import AMX, RTX_4090, machine_data
from tests.support.plans import QWEN_30B


@pytest.fixture
def awkward():
    return "a b'c\"d $HOME ${X} $(touch pwned) `id` %h %% \\n; #e {f} 模型🙂"


@pytest.fixture
def validator():
    """Runs an outside program, which `make test` installs."""

    def run(program, *arguments, **variables):
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        command = [program, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@dataclass
class Project:
    """A profile for a real model's shape and a two-socket GPU server, in a folder with an awkward name."""

    folder: Path

    @property
    def model(self):
        return self.folder / "model"

    @property
    def profile(self):
        return self.folder / "coder.yaml"

    def run(self, *arguments, **settings):
        self.profile.write_text(json.dumps({"model": "./model", **settings}, ensure_ascii=False))
        return ktctl(arguments[0], self.profile, "--machine", self.folder / "machine.json", *arguments[1:])

    def export(self, target, *arguments, **settings):
        result = self.run("export", "--to", target, *arguments, **settings)
        assert result.status == 0, result.stderr
        return result.stdout


@pytest.fixture
def project(tmp_path, awkward):
    project = Project(tmp_path / f"{awkward}: g\nExecStartPre=line")
    project.model.mkdir(parents=True)
    (project.model / "config.json").write_text(json.dumps(dict(catalogue.find(QWEN_30B).facts.config)))
    machine = machine_data(cores=64, sockets=2, nodes=2, isa=AMX, ram_gib=512, gpus=[RTX_4090] * 2)
    (project.folder / "machine.json").write_text(json.dumps(machine))
    return project

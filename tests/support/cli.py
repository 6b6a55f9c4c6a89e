"""Running ktctl through its real entry point."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from ktctl.cli.main import run


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def ktctl(*arguments):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = run([str(argument) for argument in arguments])
    return Result(status, stdout.getvalue(), stderr.getvalue())

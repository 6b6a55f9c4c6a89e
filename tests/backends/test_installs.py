import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from ktctl.backends import installs
from ktctl.backends.children import ChildError, run_child
from ktctl.findings import KtctlError
from ktctl.progress import Progress

# Its child kills ktctl, outlives it, and goes on writing into the runtime.
KILLED = """
import pathlib, sys
from ktctl.backends import installs
from ktctl.progress import Progress
script = 'touch "$0/half"; kill -9 $PPID; sleep 0.5; touch "$0/late"'
folder = pathlib.Path(sys.argv[1])
installs.install(folder, "Test", Progress(), lambda build: build.run("sh", "-c", script, folder))
"""


def install(folder, script):
    installs.install(folder, "Installing", Progress(), lambda build: build.run("sh", "-c", script, folder))


def test_a_killed_install_is_never_taken_for_a_whole_one(tmp_path):
    folder = tmp_path / "runtime"
    assert subprocess.run([sys.executable, "-c", KILLED, folder], check=False).returncode == -signal.SIGKILL
    assert (folder / "half").exists()
    assert not installs.is_installed(folder)

    install(folder, 'sleep 0.6; touch "$0/whole"')
    assert installs.is_installed(folder)
    assert {path.name for path in folder.iterdir()} == {"whole", "ktctl-runtime.json"}


def test_two_at_once_build_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(install, [tmp_path / "runtime"] * 2, ['echo x >> "$0/../runs"; sleep 0.1'] * 2))
    assert (tmp_path / "runs").read_text() == "x\n"


def test_a_failure_shows_the_last_lines(tmp_path):
    with pytest.raises(ChildError) as failure:
        install(tmp_path / "runtime", r"seq 20; printf 'no space \377\n' >&2; exit 3")
    [finding] = failure.value.findings
    assert finding.message == "Installing failed: sh ended with status 3."
    assert finding.evidence[-2:] == ("20", "no space \ufffd")
    assert failure.value.output.startswith("1\n2\n")
    assert not installs.is_installed(tmp_path / "runtime")


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(KtctlError, match="no-such-program: No such file"):
        installs.install(tmp_path / "runtime", "Test", Progress(), lambda build: build.run("no-such-program"))


def test_an_interrupt_also_ends_jobs_in_other_process_groups():
    job = (
        "import subprocess as s; job = s.Popen(['sleep', '60'], process_group=0); print(job.pid); job.wait()"
    )
    jobs = []

    def interrupt(line):
        jobs.append(psutil.Process(int(line)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_child([sys.executable, "-uc", job], "Test", installs.INSTALL_FAILED, on_line=interrupt)
    with suppress(psutil.NoSuchProcess):
        for _ in range(1000):
            if jobs[0].status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
        assert jobs[0].status() == psutil.STATUS_ZOMBIE

import subprocess
import sys

ABANDONS_A_THREAD = """
import atexit, threading, time
import re2
from ktctl.cli import main

def search(pattern=re2.compile("a+b")):
    while True:
        pattern.search("a" * 1000)  # C++ that lets go of the GIL and takes it back

def run(arguments):
    atexit.register(print, "cleaned up")
    threading.Thread(target=search, daemon=True).start()
    time.sleep(0.05)
    print("done")
    return 3

main.run = run
main.main()
"""


def test_a_thread_left_in_native_code_changes_neither_status_nor_output():
    ended = subprocess.run([sys.executable, "-c", ABANDONS_A_THREAD], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (3, "done\ncleaned up\n", "")

import subprocess
import sys
import textwrap


def run_script(source):
    """Runs Python code in a process of its own. Returns the words that it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()

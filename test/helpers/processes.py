import os
import subprocess
import sys
import textwrap

import pytest


def run_script(source):
    """Runs Python code in a process of its own. Returns the words that it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


# AddressSanitizer holds freed memory back, and cannot let `new` fail.
needs_plain_malloc = pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="under AddressSanitizer")

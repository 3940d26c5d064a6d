import functools
import gc
import os
import signal

import pytest
import torch
from oracle import assert_agrees
from ways import WAYS

import torch_ext as tx
from torch_ext._backend import cache

# Otherwise a test would pass on code that an earlier run compiled.
os.environ["TORCH_EXT_CACHE_DIR"] = ""
# A process that a shell starts in the background ignores Ctrl-C, and a test of it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    cache.clear()
    tx.metrics.reset()
    yield
    # What a test leaves pending on the device must not reach the next.
    gc.collect(0)
    tx.sync()


@pytest.fixture(params=WAYS)
def run(request):
    return WAYS[request.param]


@pytest.fixture
def agrees(run):
    """Checks a program against the Python loop, with no fallback."""
    yield functools.partial(assert_agrees, run)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()

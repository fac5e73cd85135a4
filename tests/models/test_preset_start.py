"""What a run on a preset does before it joins the job."""

import pytest

from launching import TINY, python, succeed

BEFORE_THE_JOB = """
import sys, distamp.entry

def supervise(*_):
    from tensorflow.python.eager import context
    print("ops loaded:", "tensorflow_text" in sys.modules, "devices free:", not context.context()._context_handle)

distamp.entry.supervise = supervise
distamp.main(print)
"""


@pytest.mark.slow
def test_keras_hubs_ops_load_before_the_watchdog_starts_and_make_no_tensor():
    output = succeed(python("-c", BEFORE_THE_JOB, *TINY, "model={name: keras_hub, preset: any}"))
    assert "ops loaded: True devices free: True" in output

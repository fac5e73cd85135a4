"""`python -m distamp.cluster.block_sigterm COMMAND ...` runs a command that SIGTERM does not reach.

Ignoring the signal would not do, because mpirun installs a handler of its own.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    os.execvp(sys.argv[1], sys.argv[1:])

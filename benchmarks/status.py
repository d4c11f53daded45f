"""Times `status` on five real servers, with all of them answering and with one stopped.

python -m benchmarks.status
"""

import contextlib
import os
import signal
import tempfile

from benchmarks.startup import medians, seconds, show
from tests import support
from tests.support import LLAMAFIT, zoo


def main():
    def timer(*words):
        return lambda: seconds(lambda: support.run(*words, check=True))

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ["XDG_STATE_HOME"] = folder
        argv = [*LLAMAFIT, "serve", zoo("tiny-dense"), "-c", "1k", "-t", "1"]
        for _ in range(5):
            served = stack.enter_context(
                support.serving([*argv, "--server", support.server("debian")], folder)
            )
            served.answers()
        show("five servers, against --help", *medians(timer("status"), timer("status", "--help")))
        served.process.send_signal(signal.SIGSTOP)
        show(
            "one of them hung, against --help", *medians(timer("status"), timer("status", "--help"))
        )


if __name__ == "__main__":
    main()

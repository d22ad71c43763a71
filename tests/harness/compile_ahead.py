"""Fills the compile cache on idle cores, while tests that mostly wait are running."""

import os
import re
import subprocess
import sys

_COMPILE_CHECK = re.compile(r"compiles?_(cleanly|with_no_spills)")


def is_compile_check(item):
    return bool(_COMPILE_CHECK.search(item.name))


def start(session):
    """A second pytest runs the compile checks, which this one runs last. Its verdict is unused."""
    checks = [item.nodeid for item in session.items if is_compile_check(item)]
    if not 0 < len(checks) < len(session.items):
        return
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *checks],
        cwd=session.config.rootpath,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    os.setpriority(os.PRIO_PROCESS, process.pid, 19)
    session.config.add_cleanup(lambda: (process.kill(), process.wait()))

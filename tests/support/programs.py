"""Programs that some tests need. CI must have them; elsewhere those tests are skipped."""

import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest


def program(*names, source):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"there is no {names[0]} on the PATH; {source} has it")
    return found


@contextmanager
def server(command, ready_url, log, **options):
    """Runs until the block ends, which begins once the URL answers."""
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, log.read_text()[-3000:]
                try:
                    urllib.request.urlopen(ready_url, timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.1)
            else:
                pytest.fail(f"{ready_url} never answered\n{log.read_text()[-3000:]}")
            yield process
        finally:
            process.kill()

"""Clocks and memory gauges."""

import os
import subprocess
import sys
import time
import timeit


def best_seconds(*functions, number=200, rounds=15):
    """Taken in turns, so that a busy moment is not charged to one of them alone."""
    times = [[timeit.timeit(function, number=number) / number for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def run_command(*arguments):
    """The wall and CPU seconds that a calibrant command takes, and its peak memory in MB."""
    # A child's own rusage starts from its parent's size, so it reports its high-water mark itself.
    code = "import atexit, re; from calibrant.cli import main\n"
    code += (
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])); main()"
    )
    began, cpu = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - began, sum(os.times()[2:4]) - cpu, int(done.stdout.split()[-1]) / 1024

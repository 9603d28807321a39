"""A process that logs far more than its output's pipe holds, while nobody reads it."""

import subprocess
import sys

LINES = 30_000
PROGRAM = f"""
import logging, sys
from fgvc_serve.logs import start_logging
from fgvc_serve.settings import LogSettings

start_logging(LogSettings(as_json=False))
for number in range({LINES}):
    logging.getLogger("fgvc").info("%d %s", number, "." * 100)
print("logged", file=sys.stderr, flush=True)
sys.stdin.read()
"""


def start():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes)


def test_a_stalled_reader_blocks_no_exit():
    with start() as process:
        process.stdin.close()
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_stalled_reader_loses_the_oldest_lines():
    with start() as process:
        assert process.stderr.readline() == "logged\n"
        numbers = []
        while LINES - 1 not in numbers[-1:]:
            numbers.append(int(process.stdout.readline().split()[0]))
    assert len(numbers) < LINES / 2
    assert numbers[-10_000:] == list(range(LINES - 10_000, LINES))


def test_closing_twice_writes_the_last_line_and_no_error():
    program = PROGRAM.replace(str(LINES), "1").replace("sys.stdin.read()", "logging.shutdown()")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout.split()[0], result.stderr) == ("0", "logged\n")

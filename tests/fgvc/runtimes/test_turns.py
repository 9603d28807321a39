import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fgvc.runtimes.gpu.turns import Turns


def test_batches_share_the_device_and_a_capture_has_it_alone():
    turns, both, running = Turns(), threading.Barrier(2), []

    def batches():
        with turns.shared():
            both.wait(30)
        for _ in range(200):
            with turns.shared():
                running.append(1)
                time.sleep(0.0002)
                running.pop()

    with ThreadPoolExecutor(2) as pool:
        jobs, seen = [pool.submit(batches) for _ in range(2)], []
        while not running:
            time.sleep(0)
        for _ in range(20):
            with turns.alone():
                time.sleep(0.001)
                seen += running
        assert [job.result() for job in jobs] == [None, None]
    assert not seen

"""A stand-in runtime that runs only when the test lets it."""

import threading

import numpy as np

from tests.support import SIZE


class GatedRuntime:
    """Its first logit is the image's first pixel. A pixel of 13 makes it fail."""

    max_batch, concurrency = 4, 1

    def __init__(self, file):
        self.file, self.batches, self.gate = file, [], threading.Event()

    def run(self, images):
        values = [int(image[0, 0, 0]) for image in images]
        self.batches.append(values)
        assert self.gate.wait(30)
        if 13 in values:
            raise RuntimeError("secret detail")
        return {"logits": np.array([[value, 0, 0] for value in values], np.float32)}


def image(value):
    return np.full((SIZE, SIZE, 3), value, np.uint8)

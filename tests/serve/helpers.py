import json
import socket
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fgvc


def connect(server, **options):
    return httpx.Client(base_url=server.url, timeout=60, trust_env=False, **options)


def library(bundle):
    return fgvc.load(bundle.folder, runtime="cpu")


def assert_same(served, expected):
    expected = expected.model_dump(mode="json")
    expected["familiarity"] = pytest.approx(expected["familiarity"], abs=0.02)
    for prediction in expected["predictions"]:
        prediction["probability"] = pytest.approx(prediction["probability"], abs=1e-5)
    assert served | {"model": expected["model"]} == expected


def files(*contents):
    return [("file", ("photo.jpg", content)) for content in contents]


def begin_upload(server, length, content=b"", path="/classify"):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def metric(client, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def log_of(server):
    return [json.loads(line) for line in server.log.read_text().split("\n")[:-1]]


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if b"spawn_main" in command_line(child.pid)]


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

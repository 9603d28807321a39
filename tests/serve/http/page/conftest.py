import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from fgvc_bench.harness.serving import running_server
from tests.serve.http.page.helpers import KEY, LABELS, PHONE, free_port, program
from tests.support import photos_in, relabelled


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "google-chrome")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[offline])


@pytest.fixture
def tab(browser):
    """Chromium on a narrow screen. It may raise no error, overflow or call another host."""
    context, faults = browser.new_context(viewport=PHONE), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    own = ("http://127.0.0.1:", "blob:", "data:", "file:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request))
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    context.close()
    assert width <= PHONE["width"]
    assert not faults


@pytest.fixture(scope="module")
def odd_bundle(bundle_of, tmp_path_factory):
    return relabelled(bundle_of("racnn"), tmp_path_factory.mktemp("page") / "odd", LABELS)


@pytest.fixture(scope="module")
def server(odd_bundle, bundle_of, zoom_bundle):
    bundles = odd_bundle, bundle_of("pci").folder, f"zoom={zoom_bundle.folder}"
    key = {"FGVC_API_KEY": KEY}
    with running_server(*bundles, "--runtime", "cpu", environment=key) as server:
        yield server


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(port):
    """Starts a server, always on that port."""
    return lambda *words, key=None: running_server(
        *words, "--runtime", "cpu", port=port, environment={"FGVC_API_KEY": key} if key else {}
    )


@pytest.fixture
def photos(birds, tmp_path):
    """Three that a test may change."""
    chosen = zip(photos_in(birds), "abc", strict=False)
    return [shutil.copy(photo, tmp_path / f"{name}.jpg") for photo, name in chosen]

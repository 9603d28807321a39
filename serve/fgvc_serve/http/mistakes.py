"""Naming what a client has sent as the whole body, in place of an image."""

import re

from fgvc_serve.errors import RequestError

_ADVICE = "Send the image's bytes, as with `curl --data-binary @photo.jpg` or `-F file=@photo.jpg`."
# No image begins like any of these.
_BODIES = {
    re.compile(rb'\s*(\{\s*["}]|\[\s*["{\[\d])'): f"JSON, which only /v2 takes. {_ADVICE}",
    re.compile(rb"(?i)\s*--\S+\r?\ncontent-"): (
        "a form under another Content-Type. Let the client set that header and its boundary."
    ),
    re.compile(rb"[\w.%\[\]-]{1,40}=[^=\s]"): f"a URL-encoded form. {_ADVICE}",
    re.compile(rb"\x1f\x8b\x08"): "gzip data. Unpack it, or send `Content-Encoding: gzip`.",
}


def refuse_mistaken_body(body: bytes, content_type: str) -> None:
    start = body[:512]
    found = next((name for pattern, name in _BODIES.items() if pattern.match(start)), None)
    # Every image has zero bytes.
    if not found and "urlencoded" in content_type and not start.isascii() and b"\0" not in body:
        found = f"a file from which `curl -d` has stripped bytes. {_ADVICE}"
    if found:
        raise RequestError(415, "not_an_image", f"The body is not an image, but {found}")

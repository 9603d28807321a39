"""Reading uploads into memory as they arrive, within a budget. Nothing is written to disk."""

import asyncio
import io
import re
import time
import zlib
from collections.abc import Callable

from fastapi import Request
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from fgvc_serve.errors import RequestError, overloaded
from fgvc_serve.http.queries import ClassifyQuery
from fgvc_serve.inference.service import Service
from fgvc_serve.settings import FORM_OVERHEAD, MIB, Limits

_MAX_FIELDS = 1024
# An upload counts as making progress each time this many more bytes arrive.
_PROGRESS_BYTES = 16 * 1024
_INFLATING_STEP = MIB
_ADVICE = "Send the image's bytes, as with `curl --data-binary @photo.jpg` or `-F file=@photo.jpg`."
# No image begins like any of these.
_NOT_IMAGES = {
    re.compile(rb'\s*(\{\s*["}]|\[\s*["{\[\d])'): f"JSON, which only /v2 takes. {_ADVICE}",
    re.compile(rb"(?i)\s*--\S+\r?\ncontent-"): (
        "a form under another Content-Type. Let the client set that header and its boundary."
    ),
    re.compile(rb"[\w.%\[\]-]{1,40}=[^=\s]"): f"a URL-encoded form. {_ADVICE}",
    re.compile(rb"\x1f\x8b\x08"): "gzip data. Unpack it, or send `Content-Encoding: gzip`.",
}

Upload = bytes | RequestError


class UploadReader:
    """One request's body, which counts towards --max-buffer until `close`."""

    def __init__(self, request: Request, service: Service) -> None:
        self._request, self._limits, self._service = request, service.limits, service
        self._held = 0
        self.seconds = 0.0

    def close(self) -> None:
        self._service.upload_bytes -= self._held
        self._held = 0

    async def body(self, limit: int) -> bytes:
        content = io.BytesIO()  # It grows in place, where joining pieces would take twice the room.
        await self._stream(content.write, limit)
        return content.getvalue()

    async def one(self) -> bytes:
        """The form field `file` or, under any other content type, the whole body."""
        if self._boundary() is None:
            body = await self.body(self._limits.max_upload)
            _refuse_non_image(body, self._request.headers.get("content-type", ""))
            return body
        (content,) = await self.fields("file")
        return content

    async def fields(self, *names: str) -> list[bytes]:
        """Exactly one upload under each name."""
        limit = min(len(names) * self._limits.max_upload, self._limits.max_body)
        form, contents = await self._form(names, limit), []
        for name in names:
            upload, *others = form[name]
            if others:
                raise RequestError(
                    400,
                    "too_many_files",
                    f"This route takes one '{name}', but the form has {len(others) + 1}. "
                    "Use /classify/batch.",
                )
            if isinstance(upload, RequestError):
                raise upload
            contents.append(upload)
        return contents

    async def many(self) -> list[Upload]:
        """Every field `file`, in order. One that is too large is an error of its own."""
        files = (await self._form(("file",), self._limits.max_body))["file"]
        if len(files) > self._limits.max_files:
            raise too_many_files(self._limits)
        return files

    def _boundary(self) -> str | None:
        kind, options = parse_options_header(self._request.headers.get("content-type", ""))
        return options.get("boundary", "") if kind == "multipart/form-data" else None

    def _require_space(self, more: int) -> None:
        # An upload may take only half of what the others leave. So large uploads are refused
        # first, and even stalled ones leave room for small ones.
        if self._service.upload_bytes + self._held + 2 * more > self._limits.max_buffer:
            raise overloaded("The server's upload buffer is full.")

    async def _stream(self, take: Callable[[bytes], object], limit: int, overhead: int = 0) -> None:
        headers = self._request.headers
        # Refusing on the header alone spares a client that sent `Expect: 100-continue` its upload.
        declared = int(headers.get("content-length", 0))
        if declared > limit + overhead:
            raise too_large(limit)
        self._require_space(declared)

        def keep(chunk: bytes) -> None:
            if self._held + len(chunk) > limit + overhead:
                raise too_large(limit)
            self._require_space(len(chunk))
            self._held += len(chunk)
            self._service.upload_bytes += len(chunk)
            take(chunk)

        encoding = headers.get("content-encoding", "").lower()
        inflater = _Inflater(keep) if encoding in ("gzip", "x-gzip", "deflate") else None
        if not inflater and encoding not in ("", "identity"):
            detail = f"The Content-Encoding {encoding[:40]!r} is not supported. Use gzip, or none."
            raise RequestError(415, "bad_encoding", detail)
        started, received, sent, stall = time.perf_counter(), 0, 0, self._limits.upload_stall
        try:
            async with asyncio.timeout(stall) as deadline:
                async for chunk in self._request.stream():
                    if chunk and inflater:
                        await inflater.feed(chunk)
                    elif chunk:
                        keep(chunk)
                    received, sent = received + len(chunk), sent + len(chunk)
                    if sent > limit + overhead:
                        raise too_large(limit)
                    if received >= _PROGRESS_BYTES and self._held != declared:
                        received = 0
                        deadline.reschedule(asyncio.get_running_loop().time() + stall)
        except TimeoutError:
            raise RequestError(
                408,
                "upload_stalled",
                f"The upload made almost no progress for {stall:g} s. Send it again.",
            ) from None
        if not sent and "upgrade" in headers and (declared or "transfer-encoding" in headers):
            raise RequestError(
                400,
                "body_dropped",
                "Ray's proxy drops the body of a request that asks for an upgrade. Use HTTP/1.1: "
                "`curl --http1.1`, or in Java `.version(HttpClient.Version.HTTP_1_1)`.",
            )
        if inflater and not inflater.is_complete:
            raise _bad_encoding("it is cut short")
        self.seconds = time.perf_counter() - started

    async def _form(self, names: tuple[str, ...], limit: int) -> dict[str, list[Upload]]:
        example = " ".join(f"-F {name}=@photo.jpg" for name in names)
        boundary = self._boundary()
        if boundary is None:
            detail = f"This route takes multipart/form-data, as from `curl {example}`."
            raise RequestError(415, "not_multipart", detail)
        try:
            # Latin-1 reads any bytes: a file's name is not used, so its encoding must not matter.
            with PushMultipartParser(boundary, header_charset="latin-1") as parser:
                form = _Form(parser, self._limits)
                await self._stream(form.feed, limit, FORM_OVERHEAD)
        except MultipartError as error:
            raise RequestError(
                400,
                "bad_multipart",
                f"The form cannot be read: {error}. Let the client set Content-Type and its "
                "boundary.",
            ) from error
        if missing := [name for name in names if name not in form.fields]:
            found = ", ".join(repr(name[:40]) for name in list(form.fields)[:5]) or "none"
            raise RequestError(
                400,
                "missing_file",
                f"The form has no field '{missing[0]}' (its fields: {found}). "
                f"Use `curl {example}`.",
            )
        if others := [name for name in form.fields if name not in names]:
            advice = (
                f"Options go in the query: add ?{others[0]}=... to the URL."
                if others[0] in ClassifyQuery.model_fields
                else f"Use `curl {example}`, with any options in the query."
            )
            detail = f"This route takes no form field {others[0][:40]!r}. {advice}"
            raise RequestError(400, "unknown_field", detail)
        return form.fields


class _Form:
    def __init__(self, parser: PushMultipartParser, limits: Limits) -> None:
        self.fields: dict[str, list[Upload]] = {}
        self._parser, self._limits = parser, limits
        self._count = 0

    def feed(self, chunk: bytes) -> None:
        most = self._limits.max_upload
        for event in () if self._parser.closed else self._parser.parse(chunk):
            if isinstance(event, MultipartSegment):
                self._segment, self._content, self._count = event, io.BytesIO(), self._count + 1
                if self._count > _MAX_FIELDS:
                    raise too_many_files(self._limits)
            elif event is not None:
                self._content.write(event)
            else:
                upload = self._content.getvalue() if self._segment.size <= most else too_large(most)
                self.fields.setdefault(self._segment.name, []).append(upload)


class _Inflater:
    """In steps, so that the limits hold for what a compressed body grows to."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take
        self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS)  # either header

    @property
    def is_complete(self) -> bool:
        return self._zlib.eof

    async def feed(self, chunk: bytes) -> None:
        try:
            while piece := self._zlib.decompress(chunk, _INFLATING_STEP):
                self._take(piece)
                chunk = b"" if self._zlib.eof else self._zlib.unconsumed_tail
                await asyncio.sleep(0)
            if self._zlib.unused_data:
                raise zlib.error("there is more after its end")
        except zlib.error as error:
            raise _bad_encoding(str(error)) from error


def _refuse_non_image(body: bytes, content_type: str) -> None:
    """Names what clients often send by mistake in place of an image."""
    start = body[:512]
    found = next((name for pattern, name in _NOT_IMAGES.items() if pattern.match(start)), None)
    # Every image has zero bytes.
    if not found and "urlencoded" in content_type and not start.isascii() and b"\0" not in body:
        found = f"a file from which `curl -d` has stripped bytes. {_ADVICE}"
    if found:
        raise RequestError(415, "not_an_image", f"The body is not an image, but {found}")


def _bad_encoding(cause: str) -> RequestError:
    detail = f"The body does not match its Content-Encoding: {cause}. Send it uncompressed."
    return RequestError(400, "bad_encoding", detail)


def too_large(limit: int) -> RequestError:
    return RequestError(
        413,
        "too_large",
        f"The upload is larger than {limit / MIB:.3g} MiB. Send less, or raise --max-upload.",
    )


def too_many_files(limits: Limits) -> RequestError:
    return RequestError(
        413,
        "too_many_files",
        f"A request may hold at most {limits.max_files} files. Send several requests.",
    )

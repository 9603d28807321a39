"""Reading uploads into memory as they arrive. Nothing is written to disk."""

from collections.abc import AsyncIterator

from fastapi import Request
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from fgvc_serve.problems import RequestError
from fgvc_serve.settings import BATCH_BODY_FACTOR, MIB, Limits

# Room for a form's boundaries, headers and other fields.
_FORM_OVERHEAD = MIB
_MOST_FIELDS = 1024

Upload = bytes | RequestError


async def read_one(request: Request, limits: Limits) -> bytes:
    """The form field `file` or, under any other content type, the whole body."""
    if _boundary(request) is None:
        return b"".join([chunk async for chunk in _body(request, limits.max_upload)])
    (content,) = await read_fields(request, limits, "file")
    return content


async def read_fields(request: Request, limits: Limits, *names: str) -> list[bytes]:
    """Exactly one upload under each name."""
    form = await _read_form(request, limits, names, len(names) * limits.max_upload)
    contents = []
    for name in names:
        upload, *others = form[name]
        if others:
            raise RequestError(
                400,
                "too_many_files",
                f"This route takes one '{name}', but {len(others) + 1} came. Use /classify/batch.",
            )
        if isinstance(upload, RequestError):
            raise upload
        contents.append(upload)
    return contents


async def read_many(request: Request, limits: Limits) -> list[Upload]:
    """Every field `file`, in order. One that is too large is an error of its own."""
    form = await _read_form(request, limits, ("file",), BATCH_BODY_FACTOR * limits.max_upload)
    if len(form["file"]) > limits.max_files:
        raise _too_many(limits)
    return form["file"]


def _boundary(request: Request) -> str | None:
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    return options.get("boundary", "") if kind == "multipart/form-data" else None


async def _body(request: Request, limit: int, overhead: int = 0) -> AsyncIterator[bytes]:
    # Refusing on the header alone spares a client that sent `Expect: 100-continue` its upload.
    if int(request.headers.get("content-length", 0)) > limit + overhead:
        raise _too_large(limit)
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > limit + overhead:
            raise _too_large(limit)
        if chunk:
            yield chunk


async def _read_form(
    request: Request, limits: Limits, names: tuple[str, ...], body_limit: int
) -> dict[str, list[Upload]]:
    example = " ".join(f"-F {name}=@photo.jpg" for name in names)
    boundary = _boundary(request)
    if boundary is None:
        raise RequestError(
            415, "not_multipart", f"This route takes multipart/form-data, as from `curl {example}`."
        )
    form: dict[str, list[Upload]] = {}
    try:
        # Latin-1 reads any bytes: a file's name is not used, so its encoding must not matter.
        with PushMultipartParser(boundary, header_charset="latin-1") as parser:
            fields = 0
            async for chunk in _body(request, body_limit, _FORM_OVERHEAD):
                for event in () if parser.closed else parser.parse(chunk):
                    if isinstance(event, MultipartSegment):
                        segment, pieces, fields = event, list[bytes](), fields + 1
                        if fields > _MOST_FIELDS:
                            raise _too_many(limits)
                    elif event is not None:
                        pieces.append(event)
                    else:
                        fits = segment.size <= limits.max_upload
                        upload = b"".join(pieces) if fits else _too_large(limits.max_upload)
                        form.setdefault(segment.name, []).append(upload)
    except MultipartError as error:
        raise RequestError(
            400,
            "bad_multipart",
            f"The form cannot be read: {error}. Let the client set Content-Type and its boundary.",
        ) from error
    if missing := [name for name in names if name not in form]:
        found = ", ".join(repr(name[:40]) for name in list(form)[:5]) or "none"
        raise RequestError(
            400,
            "missing_file",
            f"The form has no field '{missing[0]}' (its fields: {found}). Use `curl {example}`.",
        )
    return form


def _too_large(limit: int) -> RequestError:
    return RequestError(
        413,
        "too_large",
        f"The upload is larger than {limit / MIB:.3g} MiB. Send less, or raise --max-upload.",
    )


def _too_many(limits: Limits) -> RequestError:
    return RequestError(
        413,
        "too_many_files",
        f"A request may hold {limits.max_files} files. Send several requests.",
    )

"""The web page at /."""

from functools import partial
from pathlib import Path

import simplejpeg
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from fgvc.images import Guard, decode
from fgvc.images.framing import Frame
from fgvc_serve.http.admission import RequestContext
from fgvc_serve.http.queries import NO_QUERY
from fgvc_serve.inference.service import Service

_FILES = Path(__file__).with_name("static")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
# Else a browser may run one release's cached scripts on the next one's page.
_REVALIDATE = {"Cache-Control": "no-cache"}
_PREVIEW_SIDE = 900


class _PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_REVALIDATE)
        return response


def add_page(app: FastAPI, service: Service) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        headers = {"Content-Security-Policy": _POLICY} | _REVALIDATE
        return FileResponse(_FILES / "index.html", headers=headers)

    @app.post("/preview", dependencies=NO_QUERY, include_in_schema=False)
    async def preview(request: Request) -> Response:
        """The upload as a JPEG, turned and coloured as the models see it."""
        with RequestContext(service, request, None) as context:
            content = await context.upload.one()
            async with context.admit(1, None):
                jpeg = await service.decoder.decode(partial(_preview, content))
        return Response(jpeg, media_type="image/jpeg")

    app.mount("/page", _PageFiles(directory=_FILES))


def _preview(content: bytes, guard: Guard | None) -> bytes:
    picture = decode(content, partial(Frame.whole, longest_side=_PREVIEW_SIDE), guard)
    return bytes(simplejpeg.encode_jpeg(picture.pixels, 88))

"""The web page at /."""

from functools import partial
from pathlib import Path

import simplejpeg
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from fgvc.framing import Frame
from fgvc.images import Guard, decode
from fgvc_serve.service import Service
from fgvc_serve.visits import Visit

_FILES = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
_PREVIEW_SIDE = 900


def add_page(app: FastAPI, service: Service) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_FILES / "index.html", headers={"Content-Security-Policy": _POLICY})

    @app.post("/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        """The upright upload as a JPEG. Browsers show no TIFF, and few show HEIC."""
        with Visit(service, request, None) as visit:
            content = await visit.upload.one()
            async with visit.admitted(1, None):
                jpeg = await service.decoder.decode(partial(_preview, content))
        return Response(jpeg, media_type="image/jpeg")

    app.mount("/page", StaticFiles(directory=_FILES))


def _preview(content: bytes, guard: Guard | None) -> bytes:
    picture = decode(content, partial(Frame.whole, longest_side=_PREVIEW_SIDE), guard)
    return bytes(simplejpeg.encode_jpeg(picture.pixels, 88))

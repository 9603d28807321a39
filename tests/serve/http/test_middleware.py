"""The application in this process, with a real model."""

from functools import partial
from typing import Annotated

import pytest
from fastapi import Depends, Query, Request, Response
from starlette.testclient import TestClient

from fgvc_serve.http.app import create_app
from fgvc_serve.http.queries import ModelQuery
from fgvc_serve.inference.repository import LocalService, ModelRepository
from fgvc_serve.settings import Access, Limits
from tests.serve.helpers import library

SITE = "https://birds.example"


@pytest.fixture
def service(bundle_of):
    return LocalService(ModelRepository({"dcl": partial(library, bundle_of("dcl"))}), Limits(), 1)


def test_middleware_added_to_the_app_sees_every_route_and_error(service, uploads):
    app, seen = create_app(service, Access()), []

    @app.middleware("http")
    async def record(request, call_next):
        response = await call_next(request)
        seen.append((request.url.path, response.status_code))
        return response

    with TestClient(app, "http://localhost") as client:
        assert client.post("/classify", content=uploads[0]).json()["predictions"]
        client.post("/classify", content=b"text")
        client.post("/classify/batch", files={"file": uploads[0]})
        client.post("/embed", content=uploads[0])
        client.get("/models")
    assert seen == [
        ("/classify", 200),
        ("/classify", 415),
        ("/classify/batch", 200),
        ("/embed", 200),
        ("/models", 200),
    ]


def test_an_added_routes_dependencies_run(service):
    app, calls = create_app(service, Access()), []

    @app.post("/added", dependencies=[Depends(lambda: calls.append("dependency"))])
    async def added(request: Request, query: Annotated[ModelQuery, Query()]):
        return Response(query.model)

    with TestClient(app, "http://localhost") as client:
        assert client.post("/added?model=dcl").text == "dcl"
    assert calls == ["dependency"]


@pytest.mark.parametrize("path", ["/classify", "/preview"])
def test_an_unexpected_error_is_logged_and_answered_with_the_usual_headers(service, path, caplog):
    service.require_capacity = lambda model: 1 / 0  # stands in for a bug
    with TestClient(
        create_app(service, Access(cors_origins=(SITE,))), "http://localhost"
    ) as client:
        response = client.post(path, headers={"Origin": SITE, "X-Request-ID": "abc"})
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    assert response.headers["X-Request-ID"] == "abc"
    assert response.headers["Access-Control-Allow-Origin"] == SITE
    assert "ZeroDivisionError" in caplog.text

"""The OAuth 2 client credentials grant, with which programs get tokens. It is built on Authlib."""

from secrets import token_urlsafe
from typing import Any
from urllib.parse import parse_qsl

from authlib.oauth2.rfc6749 import (
    AuthorizationServer,
    ClientCredentialsGrant,
    ClientMixin,
    OAuth2Request,
)
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc6750 import BearerTokenGenerator
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from pandfog_edge.web.auth.accounts import SCOPES
from pandfog_edge.web.auth.guard import TOKEN_PATH, address_of
from pandfog_edge.web.context import Context, ContextDep

TOKEN_S = 3600
FORM = {
    "type": "object",
    "required": ["grant_type"],
    "properties": {"grant_type": {"const": "client_credentials"}}
    | {k: {"type": "string"} for k in ("scope", "client_id", "client_secret")},
}

router = APIRouter(tags=["access"])


@router.post(
    TOKEN_PATH,
    openapi_extra={
        "requestBody": {"content": {"application/x-www-form-urlencoded": {"schema": FORM}}}
    },
)
async def token(request: Request, context: ContextDep) -> JSONResponse:
    """Exchange a program's id and secret, sent in the form or by HTTP Basic, for a token.

    Errors are in OAuth's own format.
    """
    asked = _Request(request, dict(parse_qsl((await request.body()).decode(errors="replace"))))
    return await run_in_threadpool(
        _Server(context, address_of(request)).create_token_response, asked
    )


class _Request(OAuth2Request[Any, Any]):
    """Adapts a token request to Authlib's interface."""

    def __init__(self, request: Request, form: dict[str, str]) -> None:
        # Authlib requires an https URL. The settings allow plain HTTP on loopback only.
        super().__init__("POST", f"https://gateway{TOKEN_PATH}", headers=request.headers)
        self.payload = BasicOAuth2Payload(form)

    @property
    def args(self) -> dict[str, str]:
        return {}

    @property
    def form(self) -> dict[str, str]:
        return dict(self.payload.data)


class _Client(ClientMixin):
    """A program that asks for a token.

    Its existence is checked together with its secret, so that timing does not reveal which was
    wrong.
    """

    def __init__(self, context: Context, address: str, name: str) -> None:
        self._context, self._address, self._name = context, address, name.lower()
        self._scopes: tuple[str, ...] | None = None

    def get_client_id(self) -> str:
        return self._name

    def check_client_secret(self, client_secret: str) -> bool:
        self._scopes = self._context.verify(self._address, self._name, "program", client_secret)
        return bool(self._scopes)

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return method in _Grant.TOKEN_ENDPOINT_AUTH_METHODS

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type == _Grant.GRANT_TYPE

    def get_allowed_scope(self, scope: str | None) -> str | None:
        return (
            " ".join(own for own in self._scopes or () if not scope or own in scope.split()) or None
        )


class _Grant(ClientCredentialsGrant[Any, Any]):
    TOKEN_ENDPOINT_AUTH_METHODS = ["client_secret_basic", "client_secret_post"]  # noqa: RUF012


class _Server(AuthorizationServer[_Client, Any, JSONResponse]):
    """An Authlib authorization server that stores its tokens in the gateway's accounts."""

    def __init__(self, context: Context, address: str) -> None:
        super().__init__(SCOPES)
        self._context, self._address = context, address
        self.register_grant(_Grant)
        self.register_token_generator(
            "default", BearerTokenGenerator(lambda **_: token_urlsafe(), None, TOKEN_S)
        )

    def query_client(self, client_id: str) -> _Client:
        return _Client(self._context, self._address, client_id)

    def save_token(self, token: dict[str, Any], request: OAuth2Request[Any, Any]) -> None:
        name = request.client.get_client_id()
        self._context.accounts.grant(token["access_token"], name, token["scope"].split(), TOKEN_S)
        self._context.audit.note_look(name, self._address, "signed in")

    def create_oauth2_request(self, request: _Request) -> _Request:
        return request

    def handle_response(self, status: int | None, body: Any, headers: Any) -> JSONResponse:
        return JSONResponse(body, status or 200, dict(headers))

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Ignore Authlib's signals, which nothing subscribes to."""

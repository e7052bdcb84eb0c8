"""Signing a browser in and out."""

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel

from onecard.server.context import Caller, TheService
from onecard.server.sign_in import cookie_name, session_of, token_of
from onecard.store.users import SESSION_SECONDS

router = APIRouter(prefix="/v1/session")


class SessionView(BaseModel):
    key: str


@router.post("", status_code=201)
def sign_in(request: Request, response: Response, service: TheService, caller: Caller) -> SessionView:
    if not token_of(request):
        raise HTTPException(403, "A session cannot open another. Sign in with a token.")
    secret = service.store.users.open_session(caller)
    secure = request.url.scheme == "https"
    response.set_cookie(
        cookie_name(request), secret.cookie, SESSION_SECONDS, httponly=True, samesite="strict", secure=secure
    )
    return SessionView(key=secret.key)


@router.delete("", status_code=204)
def sign_out(request: Request, response: Response, service: TheService) -> None:
    if secret := session_of(request):
        service.store.users.close_session(secret)
    response.delete_cookie(cookie_name(request))

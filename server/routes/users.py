"""Admins add and list the people who may use the server."""

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from onecard.pipeline.spec import Settings
from onecard.server.context import TheService, require_admin
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page

router = APIRouter(prefix="/v1/users", dependencies=[Depends(require_admin)])


class NewUser(Settings):
    name: str = Field(pattern=r"^\w[\w.@-]*$", max_length=64)
    admin: bool = False


class UserView(BaseModel):
    name: str
    admin: bool


class UserWithToken(UserView):
    token: str


@router.post("", status_code=201)
def add_user(user: NewUser, service: TheService) -> UserWithToken:
    """The token is shown this once."""
    return UserWithToken(name=user.name, admin=user.admin, token=service.store.users.add(user.name, admin=user.admin))


@router.get("")
def list_users(service: TheService, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[UserView]:
    rows = service.store.users.page(after=after, limit=limit + 1)
    return Page.of((UserView(name=row.name, admin=row.admin) for row in rows), limit)

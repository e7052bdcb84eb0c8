"""Admins add and list the people who may use the server."""

from fastapi import APIRouter, Depends
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from onecard.pipeline.spec import Settings
from onecard.server.bodies import JsonBody, described_as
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


@router.post("", status_code=201, openapi_extra=described_as(NewUser.model_json_schema()))
def add_user(given: JsonBody, service: TheService) -> UserWithToken:
    """The token is shown this once."""
    try:
        user = NewUser.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError([fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]) from None
    return UserWithToken(name=user.name, admin=user.admin, token=service.store.users.add(user.name, admin=user.admin))


@router.get("")
def list_users(service: TheService, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[UserView]:
    rows = service.store.users.page(after=after, limit=limit + 1)
    return Page.of((UserView(name=row.name, admin=row.admin) for row in rows), limit)

"""The shape of every list."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Generic, Self, TypeVar

from fastapi import Query
from pydantic import BaseModel

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool

    @classmethod
    def of(cls, items: Iterable[Item], limit: int) -> Self:
        """`items` must reach one past the limit, if there are that many."""
        data = list(islice(items, limit + 1))
        return cls(data=data[:limit], has_more=len(data) > limit)

"""The models in the admin's `--models` folders. A job can also name any on the Hub."""

from fastapi import APIRouter
from pydantic import BaseModel

from onecard.pipeline.hub.model_files import ADAPTER_CONFIG
from onecard.server.context import TheService
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page
from onecard.server.pins import known_pin

router = APIRouter()

CONFIGS = [f"{depth}/{name}" for depth in ("*", "*/*") for name in ("config.json", ADAPTER_CONFIG)]


class ModelView(BaseModel):
    name: str


@router.get("/v1/models")
def list_models(service: TheService, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[ModelView]:
    folders, places = service.model_folders, service.places(known_pin)
    found = {
        str(file.parent.relative_to(folder)) for folder in folders for each in CONFIGS for file in folder.glob(each)
    }
    offered = (name for name in sorted(found) if name > after and name.isprintable() and places.folder(name))
    return Page.of((ModelView(name=name) for name in offered), limit)

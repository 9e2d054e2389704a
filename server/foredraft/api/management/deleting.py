"""POST /v1/delete."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import Field

from foredraft.api.http.call import Call
from foredraft.api.management.applying import turn_to_change
from foredraft.api.management.naming import Json, ModelName, success
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body

router = APIRouter(tags=["Management"])


class DeleteRequest(Body):
    model_name: ModelName
    dry_run: bool = Field(False, description="Says what would be deleted, and changes nothing.")


@router.post("/v1/delete")
async def delete(request: Request, body: DeleteRequest) -> Json:
    """Unloads the model, and removes its recipe and the files that were fetched for it alone."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    removal = await asyncio.to_thread(catalog.removal, pool.canonical(body.model_name))
    if not body.dry_run:
        Call.of(request.scope).manage("delete", removal.id)
        async with turn_to_change(removal.id):
            await pool.forget(removal.id)
            removal = await asyncio.to_thread(catalog.remove, removal.id)
    return success(
        f"{'Would delete' if body.dry_run else 'Deleted'} model: {removal.id}",
        deleted=[str(path) for path in removal.deleted],
        kept=removal.kept,
        size=removal.size,
    )

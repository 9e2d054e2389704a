"""GET /props and /slots."""

from importlib.metadata import version

from fastapi import APIRouter, Request

from foredraft.api.llama_server.results import sampling_params
from foredraft.api.services import Services
from foredraft.api.serving.fields import Json
from foredraft.api.serving.raw_prompts import MEDIA_MARKER
from foredraft.contracts.errors import OverloadedError

router = APIRouter(tags=["llama-server"])

_BUILD = f"foredraft-{version('foredraft')}"


@router.get("/props")
async def props(request: Request, model: str = "default") -> Json:
    """A model's settings. It loads nothing."""
    pool = Services.of(request).pool
    opened = await Services.of(request).open_model(request, model)
    recipe, vocabulary, info = opened.recipe, opened.vocabulary, pool.status(opened.name).info
    bos, eos = (
        "" if token is None else vocabulary.decode([token])
        for token in (vocabulary.bos, vocabulary.eos)
    )
    return {
        "default_generation_settings": {
            "params": sampling_params(recipe.sampling, recipe.sampling.max_tokens),
            "n_ctx": pool.context_size(opened),
        },
        "total_slots": info.parallel if info else recipe.recipe_options.parallel,
        "model_alias": opened.name,
        "model_path": str(opened.spec.main_path),
        "modalities": {
            "vision": opened.spec.mmproj_path is not None,
            "video": False,
            "audio": False,
        },
        "media_marker": MEDIA_MARKER,
        "endpoint_slots": True,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "chat_template": recipe.recipe_options.chat_template or vocabulary.chat_template or "",
        "bos_token": bos,
        "eos_token": eos,
        "build_info": _BUILD,
        "is_sleeping": info is None,
    }


@router.get("/slots")
async def slots(
    request: Request, model: str = "default", fail_on_no_slot: bool = False
) -> list[Json]:
    """How many sequences are busy, as balancers poll it. A slot's id means nothing more."""
    pool = Services.of(request).pool
    # A full server is no failed request of the model's, so this does not go through `Services`.
    opened = await pool.open(model)
    status, context = pool.status(opened.name), pool.context_size(opened)
    count = status.info.parallel if status.info else opened.recipe.recipe_options.parallel or 1
    busy = max(status.running, status.requests)
    if fail_on_no_slot and busy >= count:
        raise OverloadedError(f"Every slot of model '{opened.name}' is busy.")
    return [{"id": slot, "n_ctx": context, "is_processing": slot < busy} for slot in range(count)]

"""Finds out which drafters with weights a recipe has at hand, and whether they fit its model."""

import pkgutil
from contextlib import ExitStack
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.llama.pinned.facts import MTP_ARCHITECTURES
from foredraft.loading.context import context_settings
from foredraft.loading.drafters.loader import WeightsLoader
from foredraft.loading.fit.dry_runs import DryRuns
from foredraft.loading.fit.layout import Layout
from foredraft.speculation.drafters.registry import WEIGHTS, drafter_for


def checked_dry_runs(spec: ModelSpec, notes: list[str], *, static: bool) -> DryRuns:
    """The model with the drafts that can run. The caller closes it."""
    if read_model_header(spec.main_path).is_head:
        raise ModelLoadError(
            f"{spec.main_path.name} is a draft head, not a model. Name it as the draft_model, "
            "beside the model that it was trained for."
        )
    try:
        loaders = [
            pkgutil.resolve_name(WEIGHTS[name].loader)(name, path, spec)
            for name, path in _files_by_kind(spec).items()
        ]
        return _checked(spec, loaders, static)
    except ModelLoadError as error:
        notes.append(note_or_raise(spec, error))
    # If the fault is the model's own, this raises it again.
    return _checked(spec, [], static)


def note_or_raise(spec: ModelSpec, error: ModelLoadError) -> str:
    """A draft that `auto` found must not keep the model from loading. Nor must the one in an
    untested recipe, which its user did not choose."""
    config = spec.recipe.speculative_config
    is_chosen = config.draft_model and "untested" not in spec.recipe.labels
    if is_chosen or WEIGHTS.keys() & config.spec_types:
        raise error
    what = f"{spec.draft_path.name} is" if spec.draft_path else "The model's MTP layers are"
    return f"{what} not used. {error}"


def _checked(spec: ModelSpec, loaders: list[WeightsLoader], static: bool) -> DryRuns:
    with ExitStack() as stack:
        runs = DryRuns(spec, loaders)
        stack.callback(runs.close)
        target = runs.target.model
        for loader in loaders:
            own = runs.drafts[loader].model if loader in runs.drafts else None
            loader.check(own, target, static=static)
        settings = context_settings(target, spec.recipe.recipe_options, 0, static=static)
        runs.measure(Layout(), settings, {})
        stack.pop_all()
        return runs


def _files_by_kind(spec: ModelSpec) -> dict[str, Path]:
    config, draft = spec.recipe.speculative_config, spec.draft_path
    names = config.spec_types
    main = read_model_header(spec.main_path)
    files = {drafter_for(read_model_header(draft), names): draft} if draft else {}
    looking = "auto" in names and config.draft_max > 0 and not draft
    # A draft_model that no chosen drafter would run is a mistake to report.
    unused = draft and not {"auto", *files}.intersection(names)
    for kind, weights in WEIGHTS.items():
        wanted = kind in names or (looking and main.architecture in MTP_ARCHITECTURES)
        if weights.in_main_file and weights.recognizes(main) and wanted and not unused:
            files = {kind: spec.main_path} | files
    for name in names:
        if name in WEIGHTS and name not in files:
            raise ModelLoadError(_why_missing(name, spec))
    return files


def _why_missing(name: str, spec: ModelSpec) -> str:
    if draft := spec.draft_path:
        return (
            f"spec_type names {name}, but {draft.name} is for "
            f"{drafter_for(read_model_header(draft))}. Name that, or auto, or choose another "
            "draft_model."
        )
    if WEIGHTS[name].in_main_file:
        return (
            f"spec_type {name} needs MTP layers, and {spec.main_path.name} has none. Use a GGUF "
            "that keeps them, or name a separate MTP file as the draft_model."
        )
    return f"spec_type {name} needs a draft_model."

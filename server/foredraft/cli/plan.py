"""The commands plan and devices."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from foredraft.cli.llamacpp_flags import resolve
from foredraft.cli.models import RecipeFolders, print_columns
from foredraft.contracts.errors import NotDownloadedError
from foredraft.contracts.placement import Placement


def plan(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A recipe's name or file, a checkpoint or a GGUF.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    recipes: RecipeFolders = None,
) -> None:
    """Show where a model's weights, experts, cache and draft would go, without loading it."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.workers.preflight import plan_model

    catalog = Catalog(recipe_folders=recipes or ())
    (entry,) = resolve(context, catalog, [model])
    spec = catalog.locate(entry.recipe)
    if spec is None:
        raise NotDownloadedError(
            f"The files of {model} are not on disk, and a plan needs their tensors' sizes. "
            f"Get them with `foredraft pull {model}`."
        )
    placement = plan_model(spec)
    if as_json:
        typer.echo(json.dumps(asdict(placement), indent=2))
    else:
        _print(placement, fixed=spec.recipe.recipe_options.ctx_size is not None)


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List what a recipe's device and draft_device may name."""
    from foredraft.llama.devices import choose_devices, list_devices, unused_gpu_warning

    present = list_devices()
    default = choose_devices(None, present, "device") or [d for d in present if d.kind == "cpu"]
    if as_json:
        keys = ("name", "kind", "description", "free_bytes", "total_bytes")
        listed = [{k: getattr(d, k) for k in keys} | {"default": d in default} for d in present]
        typer.echo(json.dumps(listed, indent=2))
    else:
        rows = [("NAME", "KIND", "FREE", "TOTAL", "DEFAULT", "DESCRIPTION")]
        for d in present:
            sizes = (d.free_bytes, d.total_bytes)
            free, total = (f"{size / 1e9:.1f} GB" if d.total_bytes else "-" for size in sizes)
            rows.append((d.name, d.kind, free, total, "yes" if d in default else "", d.description))
        print_columns(rows)
    if warning := unused_gpu_warning(present):
        typer.echo(f"warning: {warning}", err=True)


def _print(placement: Placement, *, fixed: bool) -> None:
    rows = [
        ("DEVICE", "LAYERS", "WEIGHTS", "EXPERTS", "CACHE", "COMPUTE", "DRAFT", "TOTAL", "FREE")
    ]
    expert_cache = sum(use.expert_cache_bytes for use in placement.devices)
    for use in placement.devices:
        experts = use.expert_bytes + use.expert_cache_bytes
        sizes = [use.weight_bytes, experts, use.cache_bytes, use.compute_bytes]
        sizes += [use.draft_bytes, use.used_bytes, use.free_bytes]
        cells = (f"{size / (1 << 30):.2f}" if size else "-" for size in sizes)
        rows.append((use.name, str(use.layers), *cells))  # type: ignore[arg-type]
    print_columns(rows)
    shared = [use.name for use in placement.devices if use.shares_host_memory]
    typer.echo("Sizes are in GiB." + "".join(f" {n} shares the CPU's memory." for n in shared))
    source = "as ctx_size sets" if fixed else f"of the {placement.wanted_context_size:,} trained"
    typer.echo(f"\nContext: {placement.context_size:,} tokens, {source}")
    if placement.moe_layers:
        typer.echo(
            f"Experts on the CPU: {placement.cpu_moe_layers} of {placement.moe_layers} layers"
        )
    if expert_cache:
        typer.echo(f"Cache of experts: {expert_cache / (1 << 30):.2f} GiB of the GPU's EXPERTS")
    if placement.ubatch_size:
        typer.echo(f"Micro-batch: {placement.ubatch_size:,} tokens")
    if placement.draft_device:
        typer.echo(f"Draft: on {placement.draft_device}")
    for note in placement.notes:
        typer.echo(f"Note: {note}")

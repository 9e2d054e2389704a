"""The command devices."""

import json
from typing import Annotated

import typer

from foredraft.cli.models import print_columns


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

"""The commands pull, list and check."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.llamacpp_flags import resolve

RecipeFolders = Annotated[
    list[Path] | None,
    typer.Option(
        "--recipes",
        envvar="FOREDRAFT_RECIPES",
        metavar="DIR",
        help="A folder of recipes. May be given several times.",
    ),
]


def pull(
    model: Annotated[
        str,
        typer.Argument(help="A recipe's name or file, org/repo:QUANT or org/repo:file.gguf."),
    ],
    recipes: RecipeFolders = None,
) -> None:
    """Download a model with its draft, projector and adapters, and print the model's path."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.progress import progress_bars

    catalog = Catalog(recipe_folders=recipes or ())
    entry = catalog.resolve(model)
    warn(f"{entry.path}: {warning}" for warning in entry.warnings)
    with progress_bars() as on_progress:
        spec = catalog.fetch(entry.recipe, on_progress)
    warn(note for note in spec.notes if note not in entry.warnings)
    typer.echo(spec.main_path)


def list_recipes(recipes: RecipeFolders = None) -> None:
    """List the recipes, whether each is downloaded and where, and its speculation mode."""
    from foredraft.catalog.catalog import Catalog

    catalog = Catalog(recipe_folders=recipes or ())
    rows = [("NAME", "DOWNLOADED", "SPECULATION", "SIZE", "SOURCE", "PATH")]
    for entry in catalog.entries():
        speculation = entry.recipe.speculative_config
        mode = ",".join(speculation.spec_types)
        if mode == "auto" and speculation.draft_model:
            mode = "auto+draft"
        downloaded = "yes" if catalog.is_downloaded(entry.recipe) else "no"
        size = f"{entry.size_gb:.1f} GB" if entry.size_gb else "-"
        untested = ", untested" if "untested" in entry.recipe.labels else ""
        path = catalog.locate_checkpoint(entry.recipe.checkpoints.main) or "-"
        rows.append((entry.id, downloaded, mode, size, entry.origin + untested, str(path)))
    print_columns(rows)
    warn(f"skipped {fault.message}" for fault in catalog.faults())


def check(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A recipe's file, or its name.")],
    recipes: RecipeFolders = None,
) -> None:
    """Print a recipe as it will be used, in JSON, or its fault. Downloads nothing."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.catalog.files.model_files import named_checkpoints

    catalog = Catalog(recipe_folders=recipes or ())
    (entry,) = resolve(context, catalog, [file])
    warn(f"{file}: {warning}" for warning in entry.warnings)
    warn(
        f"{file}: {checkpoint} does not exist, or lacks a part."
        for checkpoint in named_checkpoints(entry.recipe)
        if Path(checkpoint).is_absolute() and not catalog.locate_checkpoint(checkpoint)
    )
    typer.echo(entry.recipe.model_dump_json(indent=2))


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    # Plain columns, unlike a table fitted to the terminal, never cut or wrap a name.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)

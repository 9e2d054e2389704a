"""The commands pull, add, list and check."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.llamacpp_flags import resolve
from foredraft.contracts.errors import InvalidRequestError, UnknownModelError

if TYPE_CHECKING:
    from foredraft.contracts.recipe import Recipe
    from foredraft.contracts.vocabulary import Vocabulary

RecipeFolders = Annotated[
    list[Path] | None,
    typer.Option(
        "--recipes",
        envvar="FOREDRAFT_RECIPES",
        metavar="DIR",
        help="A folder of recipes. May be given several times.",
    ),
]
ApiKey = Annotated[str | None, typer.Option(
    metavar="KEY", envvar="FOREDRAFT_ADMIN_KEY", show_default="FOREDRAFT_API_KEY",
    help="The running server's key.",
)]  # fmt: skip


def pull(
    model: Annotated[
        str,
        typer.Argument(help="A recipe's name or file, org/repo:QUANT or a Hugging Face URL."),
    ],
    recipes: RecipeFolders = None,
    api_key: ApiKey = None,
) -> None:
    """Download a model with its draft, projector and adapters, and print the model's path."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.client import found_server
    from foredraft.cli.download import download

    catalog = Catalog(recipe_folders=recipes or ())
    catalog.unhide(model)
    entry = catalog.resolve(model)
    warn(f"{entry.path or entry.id}: {warning}" for warning in entry.warnings)
    client = found_server(None, api_key) if catalog.lacks_downloads(entry.recipe) else None
    spec = download(catalog, entry, client)
    warn(note for note in spec.notes if note not in entry.warnings)
    typer.echo(spec.main_path)


def add(
    path: Annotated[
        Path, typer.Argument(help="A GGUF, a Modelfile, a recipe or Lemonade's user_models.json.")
    ],
    name: Annotated[str | None, typer.Option(help="The model's id. Default: the file's.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace your recipe of that name.")
    ] = False,
    recipes: RecipeFolders = None,
) -> None:
    """Make a recipe of a file, so that every server lists its model. Copies no weights."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.catalog.imports import read_imports

    catalog = Catalog(recipe_folders=recipes or ())
    imports, warnings = read_imports(path, catalog)
    if name is not None and len(imports) > 1:
        raise InvalidRequestError(f"--name names one model, but {path} holds {len(imports)}.")
    warn(f"{path}: {warning}" for warning in warnings)
    for each in imports:
        entry = catalog.add(name or each.name, each.base, each.changes, overwrite=overwrite)
        missing = (f"{file} does not exist." for file in catalog.missing_files(entry.recipe))
        warn(f"{entry.id}: {warning}" for warning in (*entry.warnings, *missing))
        typer.echo(f"Added {entry.id} as {entry.path}")


def list_recipes(recipes: RecipeFolders = None) -> None:
    """List the models, whether each is downloaded and where, and its speculation mode."""
    from foredraft.catalog.catalog import Catalog

    catalog = Catalog(recipe_folders=recipes or ())
    rows = [("NAME", "DOWNLOADED", "SPECULATION", "SIZE", "SOURCE", "PATH")]
    for entry in catalog.entries():
        speculation = entry.recipe.speculative_config
        mode = ",".join(speculation.spec_types)
        if mode == "auto" and speculation.draft_model:
            mode = "auto+draft"
        downloaded = "yes" if catalog.is_downloaded(entry.recipe) else "no"
        if downloaded == "no" and catalog.unfinished_bytes(entry.recipe) is not None:
            downloaded = "partly"
        size = f"{entry.size_gb:.1f} GB" if entry.size_gb else "-"
        untested = ", untested" if "untested" in entry.recipe.labels else ""
        path = catalog.locate_checkpoint(entry.recipe.checkpoints.main) or "-"
        source = (entry.source or entry.origin) + untested
        rows.append((entry.id, downloaded, mode, size, source, str(path)))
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


def vocabulary_of(model: str | None, folders: Sequence[Path]) -> tuple["Recipe", "Vocabulary"]:
    """For the commands that need no weights. None means the starter. Nothing is downloaded."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.llama.vocabulary import LlamaVocabulary

    catalog = Catalog(recipe_folders=folders)
    entry = catalog.resolve(model) if model else catalog.starter()
    path = catalog.locate_checkpoint(entry.recipe.checkpoints.main)
    if path is None:
        raise UnknownModelError(
            f"{entry.id} is not on this machine. Run: foredraft pull {model or entry.id}"
        )
    return entry.recipe, LlamaVocabulary.open(path)


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    # Plain columns, unlike a table fitted to the terminal, never cut or wrap a name.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)

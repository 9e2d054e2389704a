"""The command score-watermark."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.models import RecipeFolders, vocabulary_of
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.files import decode_text

if TYPE_CHECKING:
    from foredraft.contracts.recipe import WatermarkConfig

# Unmarked text is called marked less often than this.
_FALSE_ALARMS = 1e-4


def score_watermark(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(help="The text, without its prompt. - is stdin.")
    ],
    model: Annotated[
        str | None, typer.Option(help="The model that wrote it. Default: the starter recipe.")
    ] = None,
    keys: Annotated[
        str | None,
        typer.Option(
            envvar="FOREDRAFT_WATERMARK_KEYS",
            help="Integers, separated by commas. Default: the recipe's.",
        ),
    ] = None,
    ngram_len: Annotated[int | None, typer.Option(help="Default: the recipe's, else 5.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    recipes: RecipeFolders = None,
) -> None:
    """Score a text for the SynthID-Text watermark."""
    from foredraft.sampling.watermark import score

    try:
        text = decode_text(file.read())
    except ValueError as error:
        raise InvalidRequestError(f"{file.name} {error}") from None
    recipe, vocabulary = vocabulary_of(model, recipes or ())
    config = _config(recipe.sampling.watermark, keys, ngram_len)
    result = score(vocabulary.encode(text), config)
    if not result.scored_tokens:
        raise InvalidRequestError(f"The text needs at least {config.ngram_len} tokens to score.")
    marked = result.p_value < _FALSE_ALARMS
    if as_json:
        typer.echo(json.dumps({"watermarked": marked, **asdict(result)}))
    else:
        typer.echo(
            f"{'Watermarked' if marked else 'No watermark found'}: mean {result.mean:.3f} over "
            f"{result.scored_tokens} tokens, z = {result.z_score:.1f}, p = {result.p_value:.2g}"
        )


def _config(
    default: "WatermarkConfig | None", keys: str | None, ngram_len: int | None
) -> "WatermarkConfig":
    from pydantic import ValidationError

    from foredraft.contracts.recipe import WatermarkConfig

    fields = default.model_dump() if default else {}
    if keys is not None:
        fields["keys"] = keys.strip("[] ").replace(",", " ").split()
    if ngram_len is not None:
        fields["ngram_len"] = ngram_len
    if "keys" not in fields:
        raise InvalidRequestError("Give --keys, or a --model whose recipe has a watermark.")
    try:
        return WatermarkConfig.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        option = str(fault["loc"][0]).replace("_", "-")
        raise InvalidRequestError(f"--{option}: {fault['msg']}.") from error

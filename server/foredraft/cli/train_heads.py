"""The command train-heads."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.models import RecipeFolders, warn
from foredraft.contracts.errors import InvalidRequestError, TrainingError
from foredraft.platform.atomic import publish

if TYPE_CHECKING:
    from foredraft.chat.conversation import Conversation
    from foredraft.contracts.model import ModelSpec
    from foredraft.training.distillation import Distilled


def train_heads(
    model: Annotated[str, typer.Argument(help="A recipe, a GGUF file or a checkpoint.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: MODEL-medusa.gguf in the models folder."),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(help="JSON Lines, as bench reads them. Default: the bundled prompts."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=500, help="How much the model writes.")] = 200_000,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over that text.")] = 4,
    vocabulary: Annotated[
        int, typer.Option(min=32, help="The heads draft among this many common tokens.")
    ] = 4096,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    recipes: RecipeFolders = None,
) -> None:
    """Give the learned drafter a head start, and train Medusa heads, on a model's own answers."""
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.progress import progress_bars
    from foredraft.contracts.recipe import SpeculativeConfig
    from foredraft.training.prompts import load_conversations

    catalog = Catalog(recipe_folders=recipes or ())
    entry = catalog.resolve(model)
    conversations = load_conversations(prompts or ())
    default_name = f"{entry.id}-medusa.gguf".replace("/", "--").replace(":", "-")
    output = (output or catalog.home / "models" / default_name).expanduser().absolute()
    # The recipe's own draft, which may be this very output, is not needed.
    recipe = entry.recipe.model_copy(update={"speculative_config": SpeculativeConfig()})
    with _scratch_beside(output, force) as scratch:
        with progress_bars() as on_progress:
            spec = catalog.fetch(recipe, on_progress)
        if output.exists() and output.samefile(spec.main_path):
            raise InvalidRequestError(f"--output {output} is the model itself. Name another file.")
        distilled = _train(spec, conversations, tokens, epochs, vocabulary, Path(scratch), output)
    attached = {
        "checkpoints": {"main": recipe.checkpoints.main},
        "speculative_config": {"draft_model": str(output)},
    }
    typer.echo(
        f"First draft tokens right on held-out prompts: {distilled.hits / distilled.trials:.1%} "
        f"({distilled.hits} of {distilled.trials}).\n"
        "The learned drafter has its head start from the model's next load on.\n"
        "To use the Medusa heads too, set draft_model in the model's recipe, or save this as a "
        "new one:\n"
        f"{json.dumps(attached, indent=2)}\n{output}"
    )


def _scratch_beside(output: Path, force: bool) -> tempfile.TemporaryDirectory[str]:
    """Finds out before the long run whether the file can be written."""
    if output.suffix.lower() != ".gguf" or output.is_dir():
        raise InvalidRequestError(f"--output must name a .gguf file, and {output} is not one.")
    if output.exists() and not force:
        raise InvalidRequestError(f"{output} exists. Add --force, or choose another --output.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(".partial", ".", output.parent)
    except OSError as error:
        raise InvalidRequestError(f"Cannot write in {output.parent}: {error.strerror}.") from error


def _train(
    spec: "ModelSpec",
    conversations: "list[Conversation]",
    tokens: int,
    epochs: int,
    vocabulary: int,
    scratch: Path,
    output: Path,
) -> "Distilled":
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    from foredraft.llama.heads.medusa import write_heads
    from foredraft.llama.vocabulary import LlamaVocabulary
    from foredraft.loading.drafters.loader import learning_source
    from foredraft.speculation.drafters.learned.store import write_learned
    from foredraft.training.distillation import distil
    from foredraft.training.head_start import train_head_start
    from foredraft.training.output_layer import OutputLayer
    from foredraft.training.teacher import collect_dataset

    def show(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    def show_degraded(notes: Sequence[str]) -> None:
        with tqdm.external_write_mode():
            warn(notes)

    layer, interval = OutputLayer(spec.main_path), 0.2 if sys.stderr.isatty() else 30
    with tqdm(desc="Answering prompts", total=tokens, unit="token", mininterval=interval) as bar:
        dataset = collect_dataset(spec, layer, conversations, tokens, show, show_degraded)
    with tqdm(desc="Training", unit="step", mininterval=interval) as bar:
        distilled = distil(dataset, layer, vocabulary, epochs, show)
    with tqdm(desc="Training the learned drafter", unit="step", mininterval=interval) as bar:
        learner = train_head_start(dataset.answers, layer.stored, epochs, show)
    source = learning_source(spec, LlamaVocabulary.open(spec.main_path))
    try:
        write_heads(scratch / "heads", dataset.target, distilled.tensors)
        publish(scratch / "heads", output)
        if source.head_start:
            write_learned(source.head_start, source.identity, learner.stored())
    except OSError as error:
        raise TrainingError(
            f"Cannot write {error.filename or output}: {error.strerror}."
        ) from error
    return distilled

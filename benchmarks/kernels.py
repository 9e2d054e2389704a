"""The cost of a pass, and perplexity, with the stock kernels and with Foredraft's.

python benchmarks/kernels.py cost MODEL.gguf
python benchmarks/kernels.py perplexity MODEL.gguf TEXT_FILE
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from foredraft.llama import library as llama
from foredraft.llama.kernels import build
from foredraft.llama.kernels.native import VARIANTS, Library

PREFILL_CHUNK = 512
PERPLEXITY_WINDOW = 512


class Subject:
    """A model loaded for one set of kernels. Several share a process, so that they interleave."""

    def __init__(
        self, name: str, library: Library, options: argparse.Namespace, model: Path | None = None
    ) -> None:
        self.name = name
        self.label = f"{model.name} on {name}" if model else name
        self._library = library
        self._select()
        model_params = llama_cpp.llama_model_default_params()
        model_params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.model = llama.load_model(model or options.model, model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = options.sequences * (options.context + max(options.rows))
        params.n_seq_max, params.kv_unified = options.sequences, True
        params.n_threads = params.n_threads_batch = options.threads
        if name == "stock-no-flash":
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.model)
        self._batch = llama_cpp.llama_batch_init(PREFILL_CHUNK, 0, 1)

    def _select(self) -> None:
        ours = not self.name.startswith("stock")
        if ours:
            self._library.configure(self.name, invariant=False)
        self._library.install(ours)

    def decode(self, tokens: Sequence[int], start: int, outputs: int, sequences: int = 1) -> float:
        """Run `tokens` from position `start` in each sequence, and return the seconds it took."""
        self._select()
        batch = self._batch
        batch.n_tokens = len(tokens) * sequences
        for row in range(batch.n_tokens):
            sequence, index = divmod(row, len(tokens))
            batch.token[row], batch.pos[row] = tokens[index], start + index
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = index >= len(tokens) - outputs
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, start, -1)
        began = time.perf_counter()
        if llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"decoding failed: {llama.take_errors()}")
        return time.perf_counter() - began


def report_cost(subjects: Sequence[Subject], options: argparse.Namespace) -> None:
    tokens = np.random.default_rng(0).integers(100, 10000, options.context + PREFILL_CHUNK).tolist()
    prompt, sequences = tokens[: options.context], options.sequences
    chunk = PREFILL_CHUNK // sequences
    prefill = dict.fromkeys(subjects, 0.0)
    for subject in subjects:
        subject.decode(tokens[:8], 0, 1)
    for start in range(0, len(prompt), chunk):
        for subject in subjects:
            prefill[subject] += subject.decode(prompt[start : start + chunk], start, 1, sequences)
    seconds = {(subject, rows): [] for subject in subjects for rows in options.rows}
    for _ in range(options.rounds):
        for rows in options.rows:
            for subject in subjects:
                took = subject.decode(tokens[-rows:], len(prompt), rows, sequences)
                seconds[subject, rows].append(took)

    print("| Kernels |", " | ".join(map(str, options.rows)), "| Prefill, tokens/s |")
    print("|---" * (len(options.rows) + 2) + "|")
    for subject in subjects:
        costs = [f"{1000 * statistics.median(seconds[subject, rows]):.1f}" for rows in options.rows]
        speed = len(prompt) * sequences / prefill[subject]
        print(f"| {subject.name} |", " | ".join(costs), f"| {speed:.0f} |")


def surprises(subject: Subject, window: Sequence[int]) -> np.ndarray:
    """Minus the log probability of every token but the first."""
    subject.decode(window, 0, len(window))
    shape = (len(window), llama_cpp.llama_vocab_n_tokens(subject.vocabulary))
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(subject.context), shape)[:-1]
    logits = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[1:]]


def report_perplexity(subjects: Sequence[Subject], options: argparse.Namespace) -> None:
    text = options.text.read_bytes()
    buffer = (llama_cpp.llama_token * (len(text) + 2))()
    count = llama_cpp.llama_tokenize(
        subjects[0].vocabulary, text, len(text), buffer, len(buffer), True, False
    )
    tokens = buffer[: min(count, options.tokens)]
    starts = range(0, len(tokens) - 1, PERPLEXITY_WINDOW)
    baseline = None
    for subject in subjects:
        losses = np.concatenate(
            [surprises(subject, tokens[start : start + PERPLEXITY_WINDOW]) for start in starts]
        )
        baseline = losses if baseline is None else baseline
        change = losses - baseline
        print(
            f"{subject.label}: perplexity {np.exp(losses.mean()):.4f} over {len(losses)} tokens, "
            f"{np.expm1(change.mean()):+.2%} ± {change.std() / len(change) ** 0.5:.2%}"
        )


def parse_options() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", type=Path)
    shared.add_argument("--threads", type=int, default=2)
    shared.add_argument("--kernels", nargs="+", choices=["stock", "stock-no-flash", *VARIANTS])
    shared.add_argument("--library", type=Path, default=build.LIBRARY, help="another build to try")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    cost = commands.add_parser("cost", parents=[shared], help="milliseconds a pass, by rows")
    cost.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 8, 16, 32])
    cost.add_argument("--context", type=int, default=400, help="tokens in each sequence")
    cost.add_argument("--sequences", type=int, default=1)
    cost.add_argument("--rounds", type=int, default=5)
    cost.set_defaults(report=report_cost, reference=None)
    perplexity = commands.add_parser("perplexity", parents=[shared], help="against the first")
    perplexity.add_argument("text", type=Path)
    perplexity.add_argument("--tokens", type=int, default=2048)
    perplexity.add_argument("--reference", type=Path, help="a model to come first, as one in F32")
    perplexity.set_defaults(
        report=report_perplexity, sequences=1, context=PERPLEXITY_WINDOW, rows=[0]
    )
    options = parser.parse_args()
    if options.sequences * max(options.rows) > PREFILL_CHUNK:
        parser.error(f"a pass holds at most {PREFILL_CHUNK} rows over all sequences")
    return options


def main() -> None:
    options = parse_options()
    llama.initialize()
    library = Library(options.library.resolve())
    names = options.kernels or ["stock", *reversed(library.variants())]
    subjects = [Subject(name, library, options) for name in names]
    if options.reference:
        subjects.insert(0, Subject("stock-no-flash", library, options, options.reference))
    options.report(subjects, options)


if __name__ == "__main__":
    main()

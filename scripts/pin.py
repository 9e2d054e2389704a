"""Moves the pin of llama.cpp, and writes what llama/pinned/ says about it from its source.

Only names and numbers are taken. It needs the standard library and a C compiler.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts import install

LLAMA = install.ROOT / "server/foredraft/llama"
FACTS, ABI = LLAMA / "pinned/facts.py", LLAMA / "pinned/ggml_abi.h"
# The other places that name the version, and what stands before it there.
NAMED_IN = {"pyproject.toml": '"llama-cpp-python==', "Dockerfile": "ARG LLAMA_CPP_PYTHON="}

HEADERS = ("ggml-backend-impl.h", "ggml-impl.h", "ggml-cpu.h", "llama.h")
STRUCT = re.compile(r"^struct (\w+) \{(.*?)^\};", re.MULTILINE | re.DOTALL)
ENUM = re.compile(r"^enum \{.*?^\};", re.MULTILINE | re.DOTALL)


def read(path: Path) -> str:
    return path.read_text("utf-8")


def read_code(path: Path) -> str:
    """Without its line comments."""
    return re.sub(r"(?m)(^|\s)//.*", "", read(path))


def evaluate(expressions: Iterable[str], *headers: str | Path, source: Path) -> dict[str, int]:
    """Asks the C compiler, which names any expression that the headers no longer allow."""
    wanted = list(expressions)
    lines = [f'#include "{header}"' for header in ("stdio.h", *(headers or HEADERS))]
    lines += ["int main(void) {", *(f'printf("%ld ", (long)({each}));' for each in wanted), "}"]
    folders = [f"-I{source / folder}" for folder in ("ggml/include", "ggml/src", "include")]
    with tempfile.TemporaryDirectory() as scratch:
        compiler, program = shlex.split(os.environ.get("CC") or "cc"), Path(scratch, "probe")
        command = [*compiler, "-O1", *folders, "-xc", "-", "-o", str(program)]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        values = subprocess.check_output([program]).split()
    return dict(zip(wanted, map(int, values), strict=True))


def members(body: str) -> dict[str, str]:
    """The declarations in the body of one of our structs, by name, without the padding."""
    found = {}
    for declaration in (part.strip() for part in body.split(";")[:-1]):
        name = re.search(r"\(\*(\w+)\)", declaration) or re.search(r"(\w+)(\[.*)?$", declaration)
        if name and not name[1].startswith("unused"):
            found[name[1]] = declaration
    return found


def abi_header(source: Path) -> str:
    """The header keeps its members and their types, and gets their order and the gaps anew."""

    def laid_out(struct: re.Match[str]) -> str:
        kind, declared = f"struct {struct[1]}", members(struct[2])
        questions = {
            name: (f"offsetof({kind}, {name})", f"sizeof({member})", f"__alignof__({member})")
            for name in declared
            for member in [f"(({kind} *)0)->{name}"]
        }
        # The struct's end is placed like one more member.
        questions[""] = (f"sizeof({kind})", "0", f"_Alignof({kind})")
        answers = evaluate({each for three in questions.values() for each in three}, source=source)
        places = sorted((*map(answers.__getitem__, three), n) for n, three in questions.items())
        lines, end = [], 0
        for offset, size, alignment, name in places:
            if offset - end >= alignment:
                lines.append(f"char unused_{end}[{offset - end}]")
            lines += [declared[name]] if name else []
            end = offset + size
        return "".join([f"{kind} {{\n", *(f"    {line};\n" for line in lines), "};"])

    header = read(ABI)
    code = ENUM.sub("", header) + "".join(map(read, (LLAMA / "kernels").rglob("*.[ch]")))
    # The kernels paste the names of their weight types together.
    types = (f"GGML_TYPE_{file.stem.upper()}" for file in LLAMA.glob("kernels/**/types/*.c"))
    names = {*re.findall(r"\bGGML_\w*[^\W_]\b", code), *types}
    values = "".join(f"    {n} = {v},\n" for n, v in evaluate(sorted(names), source=source).items())
    return STRUCT.sub(laid_out, ENUM.sub(f"enum {{\n{values}}};", header))


class Models:
    """src/models/, where each architecture has a class, and each class names its graphs."""

    def __init__(self, source: Path) -> None:
        folder = source / "src"
        names = dict(re.findall(r'\{ *(LLM_ARCH_\w+), *"(.+?)"', read(folder / "llama-arch.cpp")))
        cases = r"((?:case \w+:\s*)+)return new (llama_model_\w+)"
        self.classes = {
            names[label]: kind
            for labels, kind in re.findall(cases, read_code(folder / "llama-model.cpp"))
            for label in re.findall(r"LLM_ARCH_\w+", labels)
        }
        declared = r"(?ms)^struct (\w+) : public (\w+) \{(.*?)^\};"
        found = re.findall(declared, read_code(folder / "models/models.h"))
        self._declared = {kind: (base, body) for kind, base, body in found}
        # By class and member: the text of a function, or of all those of a nested class.
        self._code: dict[tuple[str, str], str] = {}
        defined = r"(?ms)^(?=\S)[^\n;]*?\b(llama_model_\w+)::(\w+)(?=[<:(]).*?^\}"
        for file in folder.glob("models/*.cpp"):
            for function in re.finditer(defined, read_code(file)):
                key = function[1], function[2]
                self._code[key] = self._code.get(key, "") + function[0]

    def code(self, kind: str, member: str) -> str:
        """Follows aliases and base classes."""
        if (kind, member) in self._code or kind not in self._declared:
            return self._code.get((kind, member), "")
        base, body = self._declared[kind]
        alias = re.search(rf"using {member} = (\w+)::", body)
        return self.code(alias[1] if alias else base, member)

    def having(self, member: str, pattern: str) -> set[str]:
        return {
            n for n, kind in self.classes.items() if re.search(pattern, self.code(kind, member))
        }


def architectures(source: Path) -> dict[str, tuple[str, set[str]]]:
    """llama.cpp cannot be asked what a graph offers: it aborts, or leaves a buffer unwritten."""
    models = Models(source)
    mtp = models.having("build_arch_graph", r"\bgraph_mtp\b")
    one_layer = models.having("graph_mtp", r"n_layer_nextn == 1\b")
    return {
        "LAYER_INPUT_ARCHITECTURES": (
            "Their layers' inputs can be read.",
            models.having("graph", r"t_layer_inp\[il\] *="),
        ),
        "LAST_LAYER_OUTPUT_ARCHITECTURES": (
            "So can their last layer's output, as the input of a layer after it.",
            models.having("graph", r"t_layer_inp\[n_layer\] *="),
        ),
        "HIDDEN_STATE_ARCHITECTURES": (
            "Their last hidden state can be read.",
            models.having("graph", r"t_h_nextn *="),
        ),
        "MTP_ARCHITECTURES": ("Their MTP layer runs.", mtp),
        "SEVERAL_MTP_LAYERS": (
            "They may have more than one.",
            (mtp & models.having("graph_mtp", "nextn_layer_offset")) - one_layer,
        ),
    }


def tensors(source: Path) -> dict[str, tuple[str, set[str]]]:
    """Of the tensors whose names have no layer's number, those that are not the output layer's."""
    code = read_code(source / "src/llama-arch.cpp")
    names = dict(re.findall(r'\{ *(LLM_TENSOR_\w+), *"([^"%]+)"', code))

    def of(layer: str) -> set[str]:
        found = re.findall(rf"\{{ *(LLM_TENSOR_\w+), *\{{ *LLM_TENSOR_LAYER_{layer}\b", code)
        return {names[each] for each in found if each in names}

    return {
        "INPUT_TENSORS": ("They stay on the CPU.", of("INPUT")),
        "FIRST_LAYER_TENSORS": ("They go where the first layer does.", of("REPEATING")),
    }


def server_flags(source: Path) -> dict[str, int]:
    """llama-server's flags, and how many values each takes."""
    flags = {}
    for option in read_code(source / "common/arg.cpp").split("add_opt(common_arg(")[1:]:
        names = re.match(r"(\s*\{[^}]*\},){1,2}", option)
        handler = re.search(r"\[[^]\n]*\] *\(common_params &([^)]*)\)", option)
        examples = re.search(r"set_examples\(\{(.*?)\}", option, re.DOTALL)
        excluded = re.search(r"set_excludes\(\{[^}]*_SERVER", option)
        if not (names and handler):
            raise ValueError(f"cannot read this option in common/arg.cpp: {option[:80]}")
        if not excluded and (not examples or re.search("_(SERVER|COMMON)", examples[1])):
            count = 0 if "bool" in handler[1] else handler[1].count(",")
            flags |= dict.fromkeys(re.findall(r'"(-[^"]+)"', names[0]), count)
    return flags


def facts_module(source: Path, version: str) -> str:
    def constant(name: str, comment: str, words: Iterable[str]) -> str:
        if not (listed := " ".join(f'"{word}",' for word in sorted(words))):
            raise ValueError(f"found nothing for {name}, so llama.cpp now writes that differently")
        lines = textwrap.wrap(listed, 96, break_on_hyphens=False)
        body = "".join(f"    {line}\n" for line in lines)
        return f"# {comment}\n{name} = frozenset({{\n{body}}})  # fmt: skip"

    ggml = re.findall(r"set\(GGML_VERSION_[A-Z]+ (\d+)\)", read(source / "ggml/CMakeLists.txt"))
    code = "".join(map(read, LLAMA.rglob("*.py")))
    used = sorted(set(re.findall(r"\bfacts\.((?:GGML|LLAMA)_\w+)", code)) - {"GGML_VERSION"})
    loader = read(source / "src/llama-model-loader.cpp")
    if not (lazy := re.search(r"auto_min_size = (.+?);", loader)):
        raise ValueError("llama-model-loader.cpp no longer says which tensors it maps lazily")
    flags = server_flags(source)
    blocks = [
        '"""What the pinned llama.cpp\'s source says. scripts/pin.py writes this file."""',
        f'BINDINGS_VERSION = "{version}"\nGGML_VERSION = "{".".join(ggml)}"',
        "\n".join(f"{name} = {value}" for name, value in evaluate(used, source=source).items()),
        "# A larger tensor, such as a table of per-layer embeddings, may be mapped in any mode.\n"
        f"LAZY_TENSOR_BYTES = {evaluate([lazy[1]], source=source)[lazy[1]]}",
        *(constant(name, *listed) for name, listed in architectures(source).items()),
        *(constant(name, *listed) for name, listed in tensors(source).items()),
        constant(
            "SERVER_SWITCHES",
            "llama-server's flags that take no value.",
            (flag for flag, count in flags.items() if not count),
        ),
        constant("SERVER_OPTIONS", "Its other flags.", (flag for flag in flags if flags[flag])),
    ]
    return "\n\n".join(blocks) + "\n"


def generate(source: Path, version: str) -> dict[Path, str]:
    """Each file that depends on the pin, as it should be."""
    files = {FACTS: facts_module(source, version), ABI: abi_header(source)}
    for name, before in NAMED_IN.items():
        path = install.ROOT / name
        files[path] = re.sub(rf"(?<={re.escape(before)})[\w.]+", version, read(path))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", help="of llama-cpp-python. Default: the pinned one")
    parser.add_argument("--source", type=Path, help="its llama.cpp tree. Default: download it")
    options = parser.parse_args()
    version = (options.version or install.requirement().partition("==")[2]).removeprefix("v")
    try:
        source = options.source or install.fetch_source(version)
        files = generate(source, version)
    except (subprocess.CalledProcessError, OSError, ValueError) as error:
        sys.exit(f"foredraft: {error}\nNothing was changed. See docs/llama-cpp.md.")
    for path, text in files.items():
        if not path.exists() or text != read(path):
            path.write_text(text, "utf-8", newline="\n")
            install.say(f"rewrote {path.relative_to(install.ROOT)}")
    install.say(f"pinned to {version}, whose source is in {source}.")
    install.say("Now go through the checklist in docs/llama-cpp.md.")


if __name__ == "__main__":
    main()

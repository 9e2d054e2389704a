from pathlib import Path

import pytest

from foredraft.catalog.checkpoint import HubCheckpoint, parse_checkpoint
from foredraft.contracts.errors import DownloadError

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_M-00001-of-00002.gguf",
    "m-Q4_K_M-00002-of-00002.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "m-Q6_K-00001-of-00002.gguf",
]
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("org/m", ["m-Q4_K_M.gguf"]),
        ("org/m:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("org/m:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("org/m:Q4_0", ["m.q4_0.gguf"]),
        ("org/m:Q8_0", SPLIT),
        ("org/m:m-Q8_0-00002-of-00002.gguf", SPLIT),
        ("org/m:mtp-m-Q8_0.gguf", ["mtp-m-Q8_0.gguf"]),
        ("org/m:Q4_K", []),
        ("org/m:F16", []),
        ("org/m:Q6_K", []),
    ],
)
def test_a_checkpoint_picks_its_own_files_and_no_look_alikes(name, expected):
    assert parse_checkpoint(name).select(FILES) == expected


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("org/m:Q4_K_XL", ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf"),
        ("org/m:*", ["eagle3-m.gguf", "m-mxfp4.gguf", "m-q8_0.gguf"], "m-mxfp4.gguf"),
        ("org/m", ["m-F16.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        ("org/m", ["m-F16.gguf", "m-Q5_0.gguf"], "m-F16.gguf"),
    ],
)
def test_a_second_choice_is_taken_only_from_a_whole_listing(name, files, expected):
    assert parse_checkpoint(name).select(files) == [expected]
    assert parse_checkpoint(name).select(files, is_complete=False) == []


@pytest.mark.parametrize("repo", ["org/m-GGUF", "org/m-MTP-GGUF"])
@pytest.mark.parametrize("head", ["MTP/m-Q8_0.gguf", "heads/dflash-m-Q8_0.gguf", "mtp-m-Q8_0.gguf"])
def test_a_head_in_any_folder_is_no_candidate(repo, head):
    assert HubCheckpoint(repo, quant="Q8_0").select([head, "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]


def test_a_heads_own_repository_gives_the_head():
    assert parse_checkpoint("org/m-DFlash:Q8_0").select(["dflash-Q8_0.gguf"]) == [
        "dflash-Q8_0.gguf"
    ]


def test_an_ambiguous_quantization_lists_the_candidates():
    with pytest.raises(DownloadError, match=r"a-Q4_0\.gguf, b-Q4_0\.gguf"):
        HubCheckpoint("org/m", quant="Q4_0").select(["a-Q4_0.gguf", "b-Q4_0.gguf"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("models/m.gguf", "/base/models/m.gguf"),
        ("..\\m.GGUF", "/m.GGUF"),
        ("/m-00002-of-00002.gguf", "/m-00001-of-00002.gguf"),
    ],
)
def test_a_path_is_made_absolute(text, expected):
    assert parse_checkpoint(text, Path("/base")) == Path(expected)


@pytest.mark.parametrize(
    "text", ["", "word", "org/m:", "org/m:../x.gguf", "org/m:/x.gguf", "a/b/c", "m\0.gguf"]
)
def test_other_text_is_refused_with_the_known_forms(text):
    with pytest.raises(ValueError, match="org/repo:QUANT"):
        parse_checkpoint(text)


@pytest.mark.parametrize(
    ("address", "meant"),
    [
        ("https://huggingface.co/org/repo/", "org/repo"),
        ("huggingface.co/org/repo/tree/main", "org/repo"),
        ("https://huggingface.co/org/repo/tree/main/UD-Q4_K_XL", "org/repo:UD-Q4_K_XL"),
        ("https://huggingface.co/org/repo?show_file_info=m.gguf", "org/repo:m.gguf"),
        ("https://huggingface.co/org/repo/blob/main/a/m%201.gguf", "org/repo:a/m 1.gguf"),
        ("https://hf.co/org/repo/resolve/main/m.gguf?download=true", "org/repo:m.gguf"),
        ("hf.co/org/repo:q4_0", "org/repo:Q4_0"),
        ("hf.co/org/repo:latest", "org/repo"),
        ("hf://org/repo/m.gguf", "org/repo:m.gguf"),
        ("file:///models/a%20b.gguf", "/models/a b.gguf"),
    ],
)
def test_an_address_is_a_checkpoint(address, meant):
    assert str(parse_checkpoint(address)) == meant


@pytest.mark.parametrize(
    "address",
    [
        "https://example.com/org/repo/m.gguf",
        "https://huggingface.co/datasets/org/repo",
        "https://huggingface.co/org",
        "https://huggingface.co/org/repo/blob/v2/m.gguf",
        "hf.co/org/repo/blob/main/../m.gguf",
    ],
)
def test_an_address_of_anything_else_is_refused(address):
    with pytest.raises(ValueError, match="Write"):
        parse_checkpoint(address)

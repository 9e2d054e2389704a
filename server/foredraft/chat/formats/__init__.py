"""The tool-call formats, and the tags that models reason between."""

from foredraft.chat.formats import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    hermes,
    llama,
    mistral,
    qwen_xml,
    smollm,
)
from foredraft.chat.formats.spec import Reasoning

# The first that writes a call as the template does is the model's.
NATIVE_FORMATS = (
    hermes.HERMES,
    qwen_xml.QWEN_XML,
    glm.GLM_4_5,
    glm.GLM_4_7,
    gemma.GEMMA_4,
    gpt_oss.GPT_OSS,
    mistral.MISTRAL,
    mistral.MISTRAL_WITH_IDS,
    mistral.MISTRAL_LIST,
    deepseek.DEEPSEEK_V3_1,
    deepseek.DEEPSEEK_V3_2,
    deepseek.DEEPSEEK_V4,
    llama.LLAMA_3,
)

# For templates that write no calls: the first whose signature is in the template's source.
TAUGHT_FORMATS = (smollm.SMOLLM2, hermes.GENERIC)

# The first whose closing tag is in the template's source.
REASONING_TAGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought\n", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
)

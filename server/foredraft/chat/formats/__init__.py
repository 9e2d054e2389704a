"""The formats that are known by name, and the markers that no rendering of a template shows."""

from foredraft.chat.formats import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    hermes,
    lfm,
    llama,
    mistral,
    qwen_xml,
    smollm,
)
from foredraft.chat.formats.spec import Layout, Reasoning

# A derived format that begins a call as one of these does takes its name and its model's habits.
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
TAUGHT_FORMATS = (
    smollm.SMOLLM2,
    granite.GRANITE_3_3,
    granite.GRANITE_3_1,
    lfm.LFM2,
    hermes.GENERIC,
)

# For templates that write no reasoning: the first whose closing tag is in the template's source.
REASONING_TAGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought\n", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
    Reasoning("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
)

# Tags that a template asks the model to put around its answer, by the words that ask.
ANSWER_TAGS = {
    "<response></response>": Layout(
        text_opens=("<response>",), text_closes=("</response>",), optional=True
    ),
    "[END FINAL RESPONSE]": Layout(text_closes=("[END FINAL RESPONSE]",), optional=True),
}

"""SmolLM2, whose template knows nothing of the tools that it was trained with."""

from foredraft.chat.formats.spec import ToolFormat

SMOLLM2 = ToolFormat(
    name="smollm2",
    calls_open="<tool_call>[",
    envelope="arguments",
    separator=", ",
    calls_close="]</tool_call>",
    signature="named SmolLM, trained by Hugging Face<|im_end|>",
    # It was trained on no results, and repeats its call unless given a task that it knows.
    result="Result: $result",
    after_results=(
        "\n\nRewrite this result as one plain English sentence that answers the question."
    ),
    # The training prompt, from the model card of HuggingFaceTB/SmolLM2-1.7B-Instruct (Apache-2.0).
    instructions=(
        "You are an expert in composing functions. You are given a question and a set of possible "
        "functions. \nBased on the question, you will need to make one or more function/tool calls "
        "to achieve the purpose. \nIf none of the functions can be used, point it out and refuse "
        "to answer. \nIf the given question lacks the parameters required by the function, also "
        "point it out.\n\nYou have access to the following tools:\n<tools>$tools</tools>\n\n"
        "The output MUST strictly adhere to the following format, and NO other text MUST be "
        "included.\nThe example format is as follows. Please make sure the parameter type is "
        "correct. If no function call is needed, please make the tool calls an empty list '[]'.\n"
        '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": '
        '"value2"}},\n... (more tool calls as required)\n]</tool_call>'
    ),
)

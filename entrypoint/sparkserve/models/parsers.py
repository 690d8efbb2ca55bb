"""Choose the tool-call and reasoning parsers for a chat model, among those that the locked vLLM has."""

import re
from dataclasses import dataclass

from sparkserve.flags.table import locked_table
from sparkserve.models.description import Description

# Model types whose parsers have another name than the type: the tool-call parser, then the reasoning one.
BY_TYPE = {
    "gpt_oss": ("openai", "openai_gptoss"),
    "glm4_moe": ("glm45", "glm45"),
    "glm4_moe_lite": ("glm47", "glm45"),
    "glm_moe_dsa": ("glm47", "glm45"),
    "glm5_next": ("glm47", "glm45"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "ernie4_5_moe": ("ernie45", "ernie45"),
    "inkling2": ("inkling", "inkling"),
    "inkling2_loop": ("inkling", "inkling"),
    "inkling_mm_model": ("inkling", "inkling"),
    "kimi_k25": ("kimi_k2", "kimi_k2"),
    "laguna": ("poolside_v1", "poolside_v1"),
    "mimo_v2": ("mimo", "mimo"),
    "mimo_v2_flash": ("mimo", "mimo"),
    "minimax_m3_vl": ("minimax_m3", "minimax_m3"),
    "qwen4_moe": ("qwen4", "qwen4"),
}
# Models of these types are trained to several formats, so only the template can tell.
_SEVERAL_FORMATS = ("deepseek_v3", "granite", "kimi_k2", "mimo", "mistral", "olmo3", "qwen3")
OWN_THOUGHTS = {"nemotron_h": "nemotron_v3", "olmo3": "olmo3", "kimi_k2": "kimi_k2"}
_THINKER = re.compile(r"\b(R1|Think(ing)?|Reasoning)\b", re.IGNORECASE)

# The first row whose marks are all in the chat template wins.
BY_MARKS = (
    ("openai", ("<|channel|>commentary",)),
    ("gemma4", ("<|tool_call>",)),
    ("functiongemma", ("<start_function_call>",)),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("seed_oss", ("<seed:tool_call>",)),
    ("longcat", ("<longcat_tool_call>",)),
    ("lfm2", ("<|tool_call_start|>",)),
    ("apertus", ("<|tools_prefix|>",)),
    ("deepseek_v3", ("tool\u2581calls\u2581begin", "```json")),
    ("deepseek_v31", ("tool\u2581calls\u2581begin",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("granite", ("<|start_of_role|>", "<|tool_call|>")),
    ("glm47", ("<tool_call>", "<arg_key>")),
    ("qwen3_coder", ("<tool_call>", "<function=")),
    ("granite4", ("<|start_of_role|>", "<tool_call>")),
    ("hermes", ("<tool_call>", "</tool_call>", "arguments")),
    ("llama4_pythonic", ("<|python_start|>",)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
    ("olmo3", ("<function_calls>", "<|im_start|>")),
)
_OFF_UNLESS_ASKED = re.compile(
    r"thinking\s*(?:is\s+true|\|\s*default\(\s*false|is\s+defined\s+and\s+(?:enable_)?thinking\s*-?%)"
    r"|set\s+(?:enable_)?thinking\s*=\s*false",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Choice:
    parser: str | None
    reason: str


@dataclass(frozen=True)
class Parsers:
    tools: Choice
    reasoning: Choice
    thinks_unasked: bool
    """Whether a plain request gets reasoning. Some templates think only when they are told to."""


def chats(model: Description) -> bool:
    """Whether vLLM can make a chat prompt: from a template, or with code of its own for this family."""
    modes = locked_table().spellings["--tokenizer-mode"].names
    own_code = model.config.model_type.startswith(tuple(set(modes) - {"mistral", "cohere", "auto", "hf"}))
    return bool(model.chat_template) or own_code or model.has("tekken.json")


def choose_parsers(model: Description) -> Parsers:
    template, kind = model.chat_template, model.config.model_type
    tools, reasoning = _of_type(kind)
    by_type = f"vLLM's parser for the model type {kind}"
    if not (tools or reasoning) and (shape := model.json("tokenizer_config.json").get("response_template")):
        by_type = "tokenizer_config.json describes its answers, in `response_template`"
        tools = "hf" if "tool_calls" in str(shape) else None
        reasoning = "hf" if "thinking" in str(shape) else None
    return Parsers(
        Choice(tools, by_type) if tools else _tools_of(model),
        Choice(reasoning, by_type) if reasoning else _reasoning_of(model),
        thinks_unasked=bool(template) and not _OFF_UNLESS_ASKED.search(template),
    )


def _of_type(kind: str) -> tuple[str | None, str | None]:
    """The parsers for this model type. vLLM names most after it, so a new vLLM's need no row here."""
    if kind in BY_TYPE or kind in _SEVERAL_FORMATS:
        return BY_TYPE.get(kind, (None, None))
    tools, reasoning = (
        kind if kind in locked_table().spellings[flag].names else None
        for flag in ("--tool-call-parser", "--reasoning-parser")
    )
    return tools, reasoning


def _tools_of(model: Description) -> Choice:
    template = model.chat_template
    if not template and model.has("tekken.json"):
        return Choice("mistral", "it has Mistral's tokenizer")
    # Distilled models keep their teacher's marks, without the tokens that its parser needs.
    if not re.search(r"\btools\b", template):
        return Choice(None, "its chat template has no place for tools")
    for parser, marks in BY_MARKS:
        if all(mark in template for mark in marks):
            return Choice(parser, f"its chat template has {' and '.join(marks[:2])}")
    return Choice(None, "its chat template takes tools, in a format that sparkserve does not know")


def _reasoning_of(model: Description) -> Choice:
    """Judge by how the template begins an answer. Many that never think still strip earlier thoughts."""
    template, kind = model.chat_template, model.config.model_type
    opening = template.rpartition("add_generation_prompt")[2]
    named = _THINKER.search(model.name.rpartition("/")[2]) if "</think>" in template else None
    if "<think>" not in opening and not named:
        return Choice(None, "its chat template does not begin an answer with a thought")
    if kind in OWN_THOUGHTS:
        return Choice(OWN_THOUGHTS[kind], f"vLLM's parser for a {kind} that thinks")
    if named and "<think>" not in opening:
        return Choice("deepseek_r1", f"its name has {named[0]}, and its chat template </think>")
    if "enable_thinking" in template:
        return Choice("qwen3", "its chat template switches <think> with enable_thinking")
    if re.search(r"\bthinking\b", opening):
        return Choice("deepseek_v3", "its chat template switches <think> with `thinking`")
    return Choice("deepseek_r1", "its chat template begins each answer with <think>")

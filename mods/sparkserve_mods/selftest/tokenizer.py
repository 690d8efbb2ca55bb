"""A random checkpoint's tokenizer, and the tokens that its head favours."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
MARKERS = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>", "\uff5cDSML\uff5c"]
IMAGE_START, IMAGE_PAD, IMAGE, IMAGE_NEWLINE, IMAGE_END = IMAGE_TOKENS = range(129257, 129262)

_IMAGE_WORDS = {token: f"<|place_holder_mm_span_{431 + n:04}|>" for n, token in enumerate(IMAGE_TOKENS)}
_IMAGE_WORDS[129264] = "<\uff5cdeepseek_image\uff5c>"
_COMMON, _TEXT = 4400, 512


def common_tokens(vocabulary: int) -> list[int]:
    """The tokens that the model and its drafter both prefer, as a trained pair does; all of a tiny one's.

    Without them a drafter that proposes only its best few thousand tokens would hardly ever be right.
    """
    stride = max(1, vocabulary // _COMMON)
    return [n for n in range(vocabulary) if n % stride == 0 or n < _TEXT or n in IMAGE_TOKENS]


def save_tokenizer(folder: Path, size: int) -> None:
    """One token for each byte, DeepSeek's markers, and filler up to `size`."""
    words = [*SPECIAL_TOKENS, *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [_IMAGE_WORDS.get(number, f"w{number}") for number in range(len(words), size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([*MARKERS, *(word for number, word in _IMAGE_WORDS.items() if number < size)])
    tokenizer.save(str(folder / "tokenizer.json"))
    start, end = SPECIAL_TOKENS
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

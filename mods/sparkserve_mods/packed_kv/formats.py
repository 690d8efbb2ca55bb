"""The two cache types, and the bytes that each takes."""

PAGE = 128
"""Tokens in a page. One head's part of a page is also a KVarN tile, and a block of MiniMax-M3's attention."""
NVFP4 = "nvfp4"
KVARN = "kvarn_k4v2_g128"
CACHE_TYPES = (NVFP4, KVARN)
HEAD_SIZES = (64, 128)

KEY_BITS, VALUE_BITS = 4, 2
BALANCING_ROUNDS = 8
MEAN_SHARE = 0.999
"""How much of the squared mean a variance leaves out. The rest keeps a constant row's spread above zero."""
TAIL = 2 * PAGE
"""A request's last tokens, which KVarN keeps in 16 bits: the open tile, and one to roll back into."""


def nvfp4_bytes(head_size: int) -> int:
    """One vector: four bits a value, and a one-byte scale for every 16 values."""
    return head_size // 2 + head_size // 16


def token_bytes(cache_type: str, head_size: int) -> int:
    """One head's key and value, with their share of what the page holds besides."""
    if cache_type == NVFP4:
        return 2 * nvfp4_bytes(head_size)
    codes = PAGE * head_size * (KEY_BITS + VALUE_BITS) // 8
    scales, first_token = 3 * (PAGE + head_size), 2 * head_size
    return (codes + 2 * (scales + first_token)) // PAGE

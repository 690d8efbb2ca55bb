"""The `minimax_m3_recovering` reasoning parser."""


def register() -> None:
    from vllm.reasoning import ReasoningParserManager

    ReasoningParserManager.register_lazy_module(
        "minimax_m3_recovering", f"{__name__}.parser", "RecoveringReasoningParser"
    )

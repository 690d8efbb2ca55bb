from sparkserve.watch.figures import Figures, figures_between, parse_reading


def page(scale):
    counters = {"prompt_tokens": 1000, "prompt_tokens_cached": 400, "generation_tokens": 50}
    counters |= {"prefix_cache_queries": 1000, "prefix_cache_hits": 400}
    counters |= {"spec_decode_num_draft_tokens": 30, "spec_decode_num_accepted_tokens": 21}
    lines = [
        f'vllm:{name}_total{{engine="{n}"}} {value * scale}'
        for name, value in counters.items()
        for n in (0, 1)
    ]
    for engine, use in enumerate((0.2, 0.4)):
        gauges = {"num_requests_running": 2, "num_requests_waiting": 1, "kv_cache_usage_perc": use}
        lines += [f'vllm:{name}{{engine="{engine}"}} {value}' for name, value in gauges.items()]
        lines += [f'vllm:num_requests_waiting_by_reason{{engine="{engine}",reason="capacity"}} 1']
        lines += [f'vllm:cache_config_info{{engine="{engine}",kv_cache_size_tokens="5000"}} 1']
    return "\n".join(lines) + "\n"


def test_rates_leave_cached_tokens_out_and_cover_every_engine():
    figures = figures_between(parse_reading(page(1), at=10), parse_reading(page(3), at=14))
    assert round(figures.kv_use, 6) == 0.3
    assert figures == Figures(600, 50, 4, 2, figures.kv_use, 10_000, 0.4, 0.7)


def test_what_a_server_does_not_publish_is_unknown_and_not_zero():
    text = 'vllm:cache_config_info{kv_cache_size_tokens="None"} 1\nvllm:prefix_cache_queries_total 0\n'
    for each in (text, "", "<html>", "vllm:num_requests_running{"):
        assert figures_between(parse_reading(each, at=1), parse_reading(each, at=2)) == Figures(*[None] * 8)


def test_a_restart_between_readings_gives_no_rate():
    figures = figures_between(parse_reading(page(3), at=1), parse_reading(page(1), at=2))
    assert (figures.prefill_tok_s, figures.decode_tok_s, figures.running) == (None, None, 4)

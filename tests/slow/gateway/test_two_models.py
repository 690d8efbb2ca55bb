"""Two real models in containers, with room for one, behind one port."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

from sparkserve.protocol.state import read_state
from tests.support.gateways import KEY, Gateway
from tests.support.serving import ROOT, Cli

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS = 60


def ask_openai(url, model):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=30) as client:
        stream = client.chat.completions.create(
            model=model, messages=QUESTION, max_tokens=TOKENS, temperature=0, stream=True
        )
        chunks = list(stream)
    assert chunks[-1].choices[0].finish_reason
    return chunks[-1].model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def ask_anthropic(url, model):
    with (
        anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=30) as client,
        client.messages.stream(
            model=model, messages=QUESTION, max_tokens=TOKENS, extra_body={"temperature": 0}
        ) as stream,
    ):
        message = stream.get_final_message()
    assert message.stop_reason
    return message.model, message.content[0].text


def test_both_packages_alternate_and_no_request_fails(demo_image, tmp_path):
    """The clients never retry, and give up after 30 s of silence: less than a boot takes."""
    larger = tmp_path / "larger.yaml"
    larger.write_text(
        f"extends: {ROOT / 'recipes/demo.yaml'}\nmodel: {{repo: HuggingFaceTB/SmolLM2-360M-Instruct}}\n"
    )
    cli, sizes = Cli(tmp_path), {"demo": "135M", "larger": "360M"}

    def ask(client, model):
        served, text = client(gateway.url, model)
        assert sizes[model] in served and "Paris" in text, (served, text)
        assert not all((state := read_state(cli.state / name)) and state.alive for name in sizes)

    try:
        with Gateway(cli, "demo", larger, "--memory=5G") as gateway, ThreadPoolExecutor(50) as pool:
            list(pool.map(ask, [ask_openai, ask_anthropic] * 25, ["demo"] * 50))
            assert gateway.log.count("Starting demo") == 1
            # All at once: the running model finishes its streams before it makes room.
            list(
                pool.map(
                    ask,
                    [ask_openai, ask_anthropic, ask_anthropic, ask_openai],
                    ["demo", "demo", "larger", "larger"],
                )
            )
            ask(ask_openai, "demo")
            assert [gateway.log.count(f"Stopping {name}") for name in sizes] == [1, 1]

            launch = read_state(cli.state / "demo").launch_id
            gateway.process.kill()
            gateway.start()
            ask(ask_anthropic, "demo")
            assert read_state(cli.state / "demo").launch_id == launch
    finally:
        cli.run("stop")

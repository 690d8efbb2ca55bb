"""A server whose right scores are known: for tool-eval-bench's scenarios, and for a text's likelihood."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

CONTEXT = 8192
# By a word of the question: the tool call, and the answer that follows its result.
_CALLS = {
    # TC-01 wants get_weather and gives half for a web search. TC-04 wants the unit passed on.
    "Berlin": ("web_search", {"query": "Berlin weather"}, "It is 8C and overcast in Berlin."),
    "Tokyo": ("get_weather", {"location": "Tokyo", "units": "fahrenheit"}, "It is 64°F in Tokyo."),
}


def _chat(body):
    question = next(message["content"] for message in body["messages"] if message["role"] == "user")
    for word, (name, arguments, answer) in _CALLS.items():
        if word in question and body["messages"][-1]["role"] == "tool":
            return {"content": answer}, "stop"
        if word in question:
            function = {"name": name, "arguments": json.dumps(arguments)}
            return {
                "tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]
            }, "tool_calls"
    return {"content": "I have nothing to say."}, "stop"


def completion(body, logprob):
    """A character is a token, each with this logprob. Above -1 it is the top token, and otherwise 0 is."""
    tokens = list(map(ord, body["prompt"]))
    places = [{token: {"logprob": logprob}, 0: {"logprob": -1.0}} for token in tokens]
    return {"choices": [{"prompt_token_ids": tokens, "prompt_logprobs": [None, *places[1:]]}]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, document, status=200, stream=False):
        self.server.keys.add(self.headers.get("Authorization"))
        text = f"data: {json.dumps(document)}\n\ndata: [DONE]\n\n" if stream else json.dumps(document)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self._send(
            {"data": [{"id": "scripted", "max_model_len": CONTEXT}]},
            200 if self.path == "/v1/models" else 404,
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/completions":
            self._send(completion(body, self.server.logprob))
        elif body.get("max_tokens", 0) >= CONTEXT:
            self._send({"error": {"message": "max_tokens is beyond the context"}}, 400)
        elif self.path == "/v1/chat/completions" and self.server.refusal and "tools" in body:
            self._send({"error": {"message": self.server.refusal}}, 400)
        elif self.path == "/v1/chat/completions":
            (message, reason), stream = _chat(body), body.get("stream")
            choice = {"delta" if stream else "message": {"role": "assistant", **message}}
            self._send({"choices": [{"index": 0, "finish_reason": reason, **choice}]}, stream=stream)
        else:
            self._send({}, 404)


@contextmanager
def scoring_server(logprob=-0.5, refusal=None):
    """With a `refusal`, a request that offers tools gets that and status 400."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.logprob, server.keys, server.url = logprob, set(), f"http://127.0.0.1:{server.server_port}"
        server.refusal = refusal
        thread = Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

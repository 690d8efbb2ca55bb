"""A server that tells what reached it, and streams or fails as a request's body says."""

import asyncio
import hashlib
import json
import threading

from aiohttp import web

from tests.support.scripted_server import in_background


class Echo:
    def __init__(self, name, reply="Hello"):
        self.name, self.reply = name, reply
        self.go_on, self.dropped = threading.Event(), threading.Event()
        self.its_turn = threading.Event()
        self.tokens = 0

    def serving(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/realtime", self._realtime)
        app.router.add_route("*", "/v1/responses/{id}{rest:.*}", self._stored)
        app.router.add_post("/v1/audio/transcriptions", self._upload)
        app.router.add_post("/{path:.*}", self._echo)
        return in_background(app)

    async def _metrics(self, _):
        self.tokens += 40
        values = {
            "generation_tokens_total": self.tokens,
            "num_requests_running": 0,
            "kv_cache_usage_perc": 0.25,
        }
        lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()]
        return web.Response(text="".join(lines) + 'vllm:cache_config_info{kv_cache_size_tokens="26112"} 1\n')

    async def _models(self, _):
        return web.json_response({"data": [{"id": self.name, "max_model_len": 65536}]})

    async def _stored(self, request):
        known = request.match_info["id"] == f"of-{self.name}"
        return web.json_response(
            {"server": self.name, "method": request.method}, status=200 if known else 404
        )

    async def _upload(self, request):
        form = await request.post()
        file = form["file"]
        digest = hashlib.sha256(file.file.read()).hexdigest()
        return web.json_response([form.getall("model"), form["language"], file.filename, digest])

    async def _realtime(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "session.created"})
        async for message in socket:
            await socket.send_str(message.data)
        self.dropped.set()
        return socket

    async def _echo(self, request):
        body = await request.json()
        if not body.get("stream"):
            choices = [{"message": {"content": self.reply}}]
            seen = {
                "server": self.name,
                "path": request.path_qs,
                "headers": dict(request.headers),
                "body": body,
            }
            return web.json_response({**seen, "choices": choices}, status=body.get("status", 200))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if body.get("queued"):
            await asyncio.to_thread(self.its_turn.wait)
        await response.write(
            f"data: {json.dumps({'choices': [{'delta': {'content': self.reply}}]})}\n\n".encode()
        )
        try:
            while body.get("then") == "wait" and not self.go_on.is_set():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.dropped.set()
            raise
        if body.get("then") == "die":
            request.transport.close()
        else:
            await response.write(b"data: [DONE]\n\n")
        return response

"""Pages of an index, as real servers write them."""

import io

import pytest
import requests

from sparkserve.lock.indexes import PipSettings, Sources, Wheel

INDEX = "http://token@index.invalid/simple"
NAME = "six-1.0+cpu-py3-none-any.whl"


def find(monkeypatch, content_type, body):
    response = requests.Response()
    response.status_code, response.url, response.raw = 200, f"{INDEX}/six/", io.BytesIO(body.encode())
    response.headers["content-type"] = content_type
    monkeypatch.setattr(Sources, "get", lambda *_: response)
    return Sources(PipSettings(indexes=(INDEX,))).find("six", "1.0")


def test_a_link_with_shortened_text_is_named_by_its_url(monkeypatch):
    quoted = NAME.replace("+", "%2B")
    page = f'<base href="/files/"><a href="../">up</a><a href="{quoted}#sha256=ab">six-1.0+cp..&gt;</a>'
    wheel = Wheel(NAME, f"http://token@index.invalid/files/{quoted}", "ab")
    assert find(monkeypatch, "text/html", page) == ([wheel], [])


@pytest.mark.parametrize("body", ["{", "[]", '{"meta": {"api-version": "2.0"}, "name": "six", "files": []}'])
def test_an_unusable_page_is_named_without_its_token(monkeypatch, body):
    wheels, [problem] = find(monkeypatch, "application/vnd.pypi.simple.v1+json", body)
    assert wheels == [] and "index.invalid" in problem and "token" not in problem

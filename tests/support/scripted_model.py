"""The scripted server's model: it passes every smoke check until it is given a fault."""

import json
import re
from dataclasses import dataclass

_KNOWN = {
    "Describe it": "The capital of France is Paris. It lies on the Seine, and is known for its museums, "
    "its long avenues and its many small restaurants.",
    "France": "Paris.",
    "Japan": "Tokyo.",
    "planet": "Jupiter.",
    "sky": "Air scatters short waves of light more than long ones, so blue reaches us from every side.",
    "train": "95 minutes.",
}
_HARD = {"17 times": "391", "symbol W": "Tungsten", "taller": "Carl", "print(": "30"}
_RAW_CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Lisbon", "days": 3}}</tool_call>'


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    arguments: dict | None = None
    finish_reason: str = "stop"

    def pieces(self):
        texts = {"reasoning": self.reasoning, "content": self.content}
        return [(kind, word) for kind, text in texts.items() for word in re.findall(r"\S+\s*", text)]

    def message(self):
        function = {"name": "get_weather", "arguments": json.dumps(self.arguments)}
        calls = [{"id": "call_1", "type": "function", "function": function}] if self.arguments else []
        return {"content": self.content or None, "reasoning": self.reasoning or None, "tool_calls": calls}

    def call_deltas(self):
        if self.arguments:
            yield {"tool_calls": [{"index": 0, "id": "call_1", "function": {"name": "get_weather"}}]}
            for piece in re.findall(".{1,7}", json.dumps(self.arguments)):
                yield {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}


def _tools(body, question, faults):
    if body["messages"][-1]["role"] == "tool":
        if "drops-tool-result" in faults:
            return Answer("I have no forecast.")
        return Answer(f"It will reach {json.loads(question)['highest_celsius']} degrees.")
    if "Lisbon" not in question and "always-calls" not in faults:
        return None
    if "no-tool-parser" in faults:
        return Answer(_RAW_CALL)
    if "call-inside-thinking" in faults:
        return Answer(reasoning=_RAW_CALL)
    wrong = "string-arguments" in faults or ("streamed-string-arguments" in faults and body.get("stream"))
    leak = "</tool_call>" if "leaks-tool-markup" in faults and body.get("stream") else ""
    return Answer(leak, arguments={"city": "Lisbon", "days": "3" if wrong else 3}, finish_reason="tool_calls")


def _plain(body, question, faults):
    if "response_format" in body:
        ignored = "ignores-schema" in faults
        return json.dumps({"city": "Paris"} if ignored else {"place_name": "Paris", "is_capital": True})
    if door := re.search(r"What is the code of the (\w+) door", question):
        seen = " ".join(question.split()[-2048:]) if "forgets-past-2048" in faults else question
        code = re.search(rf"{door[1]} door is (\d+)", seen)
        return f"The code is {code[1] if code and 'forgets-all' not in faults else 1234}."
    if "loops" in faults and "sky" in question:
        return "The sky is blue " + "because it is blue " * 30
    if "fluent-nonsense" in faults:
        return "That is an interesting question, and there are many ways to look at it."
    if "loses-streamed-text" in faults and body.get("stream") and "France" in question:
        return "The capital of is . It lies on the Seine."
    hard = dict.fromkeys(_HARD, "42") if "damaged" in faults else _HARD
    return next((text for word, text in (_KNOWN | hard).items() if word in question), "Hello.")


def respond(body, faults):
    question = body["messages"][-1]["content"]
    answer = ("tools" in body and _tools(body, question, faults)) or Answer(_plain(body, question, faults))
    thought = "Let me think about that."
    if "long-thinker" in faults and body["max_tokens"] < 1000:
        return Answer(reasoning=thought, finish_reason="length")
    if "no-reasoning-parser" in faults and answer.content and "response_format" not in body:
        answer.content = f"{thought}</think>{answer.content}"
    elif "unclosed-thinking" in faults and "train" in question:
        return Answer(reasoning=f"{thought} {answer.content}")
    elif "no-thinking" not in faults:
        answer.reasoning = answer.reasoning or thought
    return answer

// Sends one prompt to two models, and streams their answers side by side, as text.

import { call } from "./gateway.js";

const form = document.querySelector("#chat form");
const prompt = form.querySelector("textarea");
const [send, cancel] = form.querySelectorAll("button");
const sides = [0, 1].map(() =>
  document.querySelector(".sides").appendChild(document.querySelector("#side").content.firstElementChild.cloneNode(true)),
);
let offered = "";

export function offerModels(models) {
  const chatting = models.filter((model) => model.capabilities.includes("chat"));
  if (offered === (offered = chatting.map((model) => model.name).join())) return;
  // Only those that run are chosen beforehand: a prompt for another would start it.
  const ready = chatting.filter((model) => model.status === "ready");
  sides.forEach((side, position) => {
    const select = side.querySelector("select");
    select.replaceChildren(...(position ? [new Option("No second model", "")] : []), ...chatting.map(({ name }) => new Option(name, name)));
    if (ready[position]) select.value = ready[position].name;
  });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split(/\r?\n/);
    rest = lines.pop();
    yield* lines;
  }
}

async function ask(side, content, signal) {
  const [timing, reasoning, answer, error] = [".timing", ".reasoning", ".answer", ".error"].map((part) => side.querySelector(part));
  for (const part of [timing, reasoning, answer, error]) part.textContent = "";
  const model = side.querySelector("select").value;
  if (!model) return;
  const body = { model, messages: [{ role: "user", content }], stream: true, stream_options: { include_usage: true } };
  const sent = performance.now();
  let first, last, ended;
  timing.textContent = "waiting";
  try {
    for await (const line of linesOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      if (line.startsWith(': "')) timing.textContent = JSON.parse(line.slice(2)); // the gateway's keep-alive
      ended ||= line === "data: [DONE]";
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices?.[0]?.delta ?? {};
      const thought = delta.reasoning ?? delta.reasoning_content;
      if (thought || delta.content) {
        first ??= performance.now();
        last = performance.now();
        timing.textContent = `first token in ${((first - sent) / 1000).toFixed(2)} s`;
        if (thought) reasoning.append(thought);
        if (delta.content) answer.append(delta.content);
      }
      const tokens = event.usage?.completion_tokens;
      if (tokens && last > first) timing.append(`, ${tokens} tokens at ${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tok/s`);
    }
    if (!ended) throw new Error("The answer was cut off.");
  } catch (problem) {
    error.textContent = signal.aborted ? "Cancelled." : problem.message;
  }
  if (!first) timing.textContent = "";
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (send.hidden) return;
  const control = new AbortController();
  cancel.onclick = () => control.abort();
  [send.hidden, cancel.hidden] = [true, false];
  await Promise.all(sides.map((side) => ask(side, prompt.value, control.signal)));
  [send.hidden, cancel.hidden] = [false, true];
});

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

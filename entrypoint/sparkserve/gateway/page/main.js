// Asks for the gateway's state once a second, and hands it to each part of the page.

import { offerModels } from "./chat.js";
import { call, KeyNeeded, rememberKey } from "./gateway.js";
import { showModels } from "./models.js";
import { showPlots } from "./plots.js";

const trouble = document.querySelector("#trouble");
const login = document.querySelector("#login");
const main = document.querySelector("main");

async function update() {
  try {
    const state = await (await call("gateway/state")).json();
    [login.hidden, main.hidden, trouble.textContent] = [true, false, ""];
    showModels(state.models);
    showPlots(state);
    offerModels(state.models);
  } catch (problem) {
    const needsKey = problem instanceof KeyNeeded;
    if (needsKey) [login.hidden, main.hidden] = [false, true];
    trouble.textContent = needsKey ? problem.message : `No word from the gateway: ${problem.message}`;
  }
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  rememberKey(document.querySelector("#key").value);
  login.reset();
  update();
});

document.querySelector("#address").textContent = new URL("v1", location.href);
for (;;) {
  if (!document.hidden && login.hidden) await update();
  await new Promise((resume) => setTimeout(resume, 1000));
}

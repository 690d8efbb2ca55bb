// The list of models, their buttons, and the explained log. All that a server says is set as text.

import { call, modelPath } from "./gateway.js";
import { colourOf } from "./plots.js";

const list = document.querySelector("#models");
const dialog = document.querySelector("#log");
const rows = new Map();

const number = (value, digits = 0) => value?.toLocaleString("en", { maximumFractionDigits: digits }) ?? "?";
const percent = (share) => (share === null ? "?" : `${Math.round(share * 100)}%`);

export function showModels(models) {
  for (const [name, row] of rows) {
    if (!models.some((model) => model.name === name)) rows.delete(name) && row.remove();
  }
  models.forEach((model, position) => {
    const row = rows.get(model.name) ?? addRow(model.name);
    const set = (part, text) => setText(row.querySelector(part), text);
    row.dataset.status = model.status;
    row.style.setProperty("--colour", colourOf(position));
    set(".repo", model.model + (model.kept ? ", kept up" : ""));
    set(".status", model.status);
    set(".progress", model.progress.replace(new RegExp(`^${model.status}[:,]? ?`), ""));
    set(".figures", figuresOf(model));
    const bar = row.querySelector("progress");
    bar.hidden = model.status !== "starting";
    if (model.boot_share === null) bar.removeAttribute("value");
    else bar.value = model.boot_share;
    row.querySelector(".start").disabled = !["stopped", "failed"].includes(model.status);
    row.querySelector(".stop").disabled = ["stopped", "stopping"].includes(model.status);
    showFindings(row.querySelector(".findings"), [...model.findings, ...row.refusals]);
  });
}

// Only when it has changed, so that a selection survives.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function figuresOf({ figures, waiting }) {
  if (!figures) return waiting ? `requests that wait for it: ${waiting}` : "";
  const shares = { "cache hits": figures.cache_hit_rate, "drafts accepted": figures.draft_acceptance };
  const more = Object.entries(shares).filter(([, share]) => share !== null);
  return [
    `${number(figures.decode_tok_s, 1)} tok/s, ${number(figures.running)} running, ${number(figures.waiting + waiting)} waiting`,
    [`KV ${percent(figures.kv_use)} of ${number(figures.kv_tokens)} tokens`, ...more.map(([name, share]) => `${name} ${percent(share)}`)].join(", "),
  ].join("\n");
}

function addRow(name) {
  const row = document.querySelector("#model").content.firstElementChild.cloneNode(true);
  row.querySelector("h2").textContent = row.dataset.name = name;
  row.refusals = [];
  for (const action of ["start", "stop"]) {
    row.querySelector(`.${action}`).addEventListener("click", async ({ target }) => {
      [target.disabled, row.refusals] = [true, []];
      await call(modelPath(name, action), { method: "POST" }).catch((problem) => row.refusals.push(asFinding(problem)));
    });
  }
  row.querySelector(".show-log").addEventListener("click", () => showLog(name));
  rows.set(name, list.appendChild(row));
  return row;
}

const asFinding = (problem) => ({ level: "error", message: problem.message, code: "request-failed", fix: "Try again." });

function showFindings(place, findings) {
  if (place.shown === (place.shown = JSON.stringify(findings))) return;
  const element = (tag, className, textContent) => Object.assign(document.createElement(tag), { className, textContent });
  place.replaceChildren(
    ...findings.map(({ level, message, code, fix }) => {
      const line = element("p", level, `${message} [${code}]`);
      line.append(element("span", "fix", `Fix: ${fix}`));
      return line;
    }),
  );
}

async function showLog(name) {
  const [text, findings] = [dialog.querySelector("pre"), dialog.querySelector(".findings")];
  dialog.querySelector("h2").textContent = dialog.dataset.name = name;
  text.textContent = "Reading...";
  showFindings(findings, []);
  if (!dialog.open) dialog.showModal();
  const log = await call(modelPath(name, "log"))
    .then((response) => response.json())
    .catch((problem) => ({ findings: [asFinding(problem)] }));
  if (dialog.dataset.name !== name) return;
  showFindings(findings, log.findings);
  const parts = Object.entries({ "The launcher": log.launcher, "The end of the last boot's log": log.boot });
  text.textContent = parts.flatMap(([title, part]) => (part ? `${title}:\n${part}` : [])).join("\n") || "There is no log yet.";
  text.scrollTop = text.scrollHeight;
}

dialog.querySelector("#reload").addEventListener("click", () => showLog(dialog.dataset.name));

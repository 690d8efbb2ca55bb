// Calls to the gateway. The key stays in this tab.

export class KeyNeeded extends Error {}

export function rememberKey(key) {
  sessionStorage.setItem("key", key.trim());
}

export async function call(path, { body, ...options } = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = sessionStorage.getItem("key");
  if (key && /^[ -~]+$/.test(key)) headers["x-api-key"] = key; // a header can carry no other
  const response = await fetch(path, { ...options, headers, body: body && JSON.stringify(body) });
  if (response.status === 401) throw new KeyNeeded(key ? "That is not this gateway's key." : "");
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const told = isJson ? (await response.json()).error?.message : await response.text();
  throw new Error(told || `HTTP ${response.status}`);
}

export const modelPath = (name, action) => `gateway/models/${encodeURIComponent(name)}/${action}`;

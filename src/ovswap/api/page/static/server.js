import { byId, setText } from "./dom.js";

export class ServerError extends Error {}

const KEPT_FOR_NOW = "It is kept until this tab closes.";

let askingForKey = null;

function askForKey(title, note) {
  askingForKey ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    const field = dialog.querySelector("input");
    setText(byId("key-title"), title);
    setText(byId("key-note"), note);
    dialog.onclose = () => {
      if (field.value.trim()) sessionStorage.setItem("key", field.value.trim());
      field.value = "";
      askingForKey = null;
      resolve();
    };
    dialog.showModal();
  });
  return askingForKey;
}

for (const button of document.querySelectorAll("[name=admin-key]")) {
  button.onclick = () => askForKey("Enter a key from adminKeys", KEPT_FOR_NOW);
}

// The chat goes too, since whoever has the browser next should not read it.
byId("forget-key").onclick = () => {
  byId("chat-form").elements.clear.click();
  sessionStorage.removeItem("key");
  location.reload();
};

export async function request(path, { body, signal, method = body ? "POST" : "GET" } = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    byId("forget-key").hidden = !key;
    const headers = { "X-Requested-With": "fetch" };
    // A header holds bytes, so a key goes as its UTF-8.
    if (key) headers["X-API-Key"] = String.fromCharCode(...new TextEncoder().encode(key));
    const isJson = body && !(body instanceof FormData);
    if (isJson) headers["Content-Type"] = "application/json";
    const reply = await fetch(path, { method, headers, signal, body: isJson ? JSON.stringify(body) : body });
    if (reply.ok) return reply;
    if (reply.status !== 401 || reply.headers.get("WWW-Authenticate") !== "Bearer") {
      const { error } = await reply.json().catch(() => ({}));
      const failure = new ServerError(error?.message ?? error ?? `The server answered ${reply.status}.`);
      throw Object.assign(failure, { status: reply.status });
    }
    if (key !== sessionStorage.getItem("key")) continue;
    await askForKey("This server needs an API key", key ? "That key was refused." : KEPT_FOR_NOW);
  }
}

export const get = async (path) => (await request(path)).json();
export const post = async (path, body) => (await request(path, { body })).json();

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => /^data: ?\{/.test(each))) {
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new ServerError(event.error.message ?? event.error);
      yield event;
    }
  }
}

import { byId, followingTheEnd, setText, syncOptions } from "./dom.js";
import { get, ServerError } from "./server.js";

const MAX_PIECES = 1000;

let shown = { model: "", logbook: null, last: 0 };

export async function showLogs({ models }) {
  const [log, select] = [byId("log"), byId("log-source")];
  syncOptions(select, [["", "Everything"], ...models.map(({ id }) => [id, id])]);
  const model = select.value;
  // The line that gave its error may be too old to have been kept.
  setText(byId("log-error"), models.find(({ id }) => id === model)?.error ?? "");
  const after = model === shown.model ? shown.last : 0;
  const reply = await get(`/api/logs?${new URLSearchParams({ model, after })}`).catch((error) => {
    if (!(error instanceof ServerError && error.status === 403)) throw error;
  });
  log.hidden = !reply;
  byId("log-refused").hidden = Boolean(reply);
  if (!reply) return;
  const { text, last, logbook } = reply;
  const hasRestarted = after && logbook !== shown.logbook;
  shown = { model, logbook, last: hasRestarted ? 0 : last };
  if (hasRestarted) return showLogs({ models });
  if (!after) log.replaceChildren();
  followingTheEnd(log, () => {
    if (text) log.append(text);
    while (log.childNodes.length > MAX_PIECES) log.firstChild.remove();
  });
}

import { byId, clock, element, syncChildren } from "./dom.js";
import { get } from "./server.js";

const STATE_AFTER = { loading: "loading", loaded: "resident", woken: "resident", parked: "parked" };
const MAX_LANES = 20;
const MAX_EVICTIONS = 100;

export async function showTimeline() {
  const { now, events, guesses } = await get("/api/timeline");
  const span = Number(byId("span").value) || Math.max(10, now - (events[0]?.time ?? now));
  const lanes = [...Map.groupBy(events, (event) => event.model)]
    .sort(([, a], [, b]) => b.at(-1).number - a.at(-1).number)
    .slice(0, MAX_LANES)
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([model, own]) => lane(model, own, now - span, now));
  const ends = [element("span", {}, clock(now - span)), element("span", {}, "now")];
  const axis = element("div", { className: "lane" }, element("span"), element("div", { className: "axis" }, ...ends));
  byId("lanes").replaceChildren(...lanes, axis);

  const settled = guesses.right + guesses.wrong;
  byId("guesses").textContent = settled ? `Loading ahead was right ${guesses.right} of ${settled} times.` : "";

  const evictions = events.filter((event) => event.ahead || ["parked", "unloaded", "failed"].includes(event.change));
  syncChildren(byId("evictions"), evictions.slice(-MAX_EVICTIONS).reverse(), (event) => `${event.time} ${event.number}`, (event) =>
    element("li", {}, element("time", {}, clock(event.time)), element("strong", {}, event.model), ` ${event.change}${event.ahead ? " ahead" : ""}: ${event.reason}`),
  );
}

function lane(model, events, start, now) {
  const percent = (seconds) => `${(100 * seconds) / (now - start)}%`;
  const stays = events.flatMap((event, index) => {
    const next = events[index + 1];
    const state = STATE_AFTER[event.change];
    const [from, to] = [Math.max(start, event.time), next?.time ?? now];
    if (!state || to < start) return [];
    const ending = next?.reason ? `, then ${next.change}: ${next.reason}` : "";
    const title = `${state} from ${clock(event.time)}${event.ahead ? ` (ahead: ${event.reason})` : ""}${ending}`;
    return element("span", { className: state, title, style: { left: percent(from - start), width: percent(to - from) } });
  });
  return element("div", { className: "lane" }, element("span", { title: model }, model), element("div", { className: "track" }, ...stays));
}

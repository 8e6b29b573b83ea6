import { showChat } from "./chat.js";
import { byId, element, syncOptions } from "./dom.js";
import { get, post, request } from "./server.js";

const field = (label, tag, name, more = {}) => element("label", {}, label, element(tag, { name, required: true, ...more }));
const lines = (text) => text.split(/\r?\n/).filter((line) => line.trim());
const plain = (text) => [element("pre", {}, text)];
const scored = (score, text) => `${score.toFixed(3)}  ${text}`;
const predict = (model, body) => post(`/v1/models/${encodeURIComponent(model)}:predict`, body);
const asBase64 = async (file) => ({ b64: btoa(Array.from(await file.bytes(), (byte) => String.fromCharCode(byte)).join("")) });

// For each task but chat: its fields, and how to turn their values into the result's nodes.
const TASKS = {
  embeddings: {
    fields: () => [field("Texts, one a line", "textarea", "texts", { rows: 5 })],
    async run(model, form) {
      const input = lines(form.get("texts"));
      const vectors = (await post("/v1/embeddings", { model, input })).data.map((each) => each.embedding);
      const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
      const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
      const rows = vectors.map((vector, index) => scored(cosine(vectors[0], vector), input[index]));
      return plain([`${vectors[0].length} dimensions. Similarity to the first text:`, ...rows].join("\n"));
    },
  },
  rerank: {
    fields: () => [field("Query", "input", "query"), field("Documents, one a line", "textarea", "documents", { rows: 5 })],
    async run(model, form) {
      const documents = lines(form.get("documents"));
      const { results } = await post("/v1/rerank", { model, query: form.get("query"), documents });
      return plain(results.map((each) => scored(each.relevance_score, documents[each.index])).join("\n"));
    },
  },
  classification: {
    // Only a model that reads tokens has a context.
    fields: ({ context_length }) => [
      context_length ? field("Text", "textarea", "input", { rows: 3 }) : field("Image", "input", "input", { type: "file", accept: "image/*" }),
    ],
    async run(model, form) {
      const input = form.get("input");
      const instances = [input instanceof File ? await asBase64(input) : input];
      const { predictions } = await predict(model, { instances, parameters: { top_k: 5 } });
      return plain(predictions[0].labels.map(({ score, label }) => scored(score, label)).join("\n"));
    },
  },
  entities: {
    fields: () => [field("Text", "textarea", "input", { rows: 3 })],
    async run(model, form) {
      const { predictions } = await predict(model, { instances: [form.get("input")] });
      return plain(predictions[0].map(({ score, label, word }) => scored(score, `${label}  ${word}`)).join("\n") || "No entities.");
    },
  },
  transcription: {
    fields: () => [
      field("Recording", "input", "file", { type: "file", accept: "audio/*,video/*" }),
      field("Language", "input", "language", { required: false, placeholder: "detected" }),
    ],
    async run(model, form) {
      form.set("model", model);
      return plain((await post("/v1/audio/transcriptions", form)).text);
    },
  },
  speech: {
    fields: () => [
      field("Text", "textarea", "input", { rows: 3 }),
      field("Voice", "input", "voice", { required: false, placeholder: "default" }),
    ],
    async run(model, form) {
      const body = { model, input: form.get("input"), voice: form.get("voice") || null, response_format: "wav" };
      const sound = await (await request("/v1/audio/speech", { body })).blob();
      return [element("audio", { controls: true, src: URL.createObjectURL(sound) })];
    },
  },
  images: {
    fields: () => [
      field("Prompt", "textarea", "prompt", { rows: 3 }),
      field("Size", "input", "size", { required: false, placeholder: "512x512" }),
      field("Steps", "input", "steps", { required: false, type: "number", min: 1 }),
    ],
    async run(model, form) {
      const prompt = form.get("prompt");
      const body = { model, prompt, size: form.get("size") || null, steps: Number(form.get("steps")) || null };
      const { data } = await post("/v1/images/generations", body);
      return data.map((each) => element("img", { src: `data:image/png;base64,${each.b64_json}`, alt: prompt }));
    },
  },
  tensors: {
    async fields({ id }) {
      const { inputs } = await get(`/v2/models/${encodeURIComponent(id)}`);
      return inputs.flatMap(({ name, datatype, shape }) => {
        const label = `${name} (${datatype}, shape ${JSON.stringify(shape)}), as JSON`;
        const text = field(label, "textarea", `json ${name}`, { rows: 3, required: false });
        const image = field(`Or ${name} as an image`, "input", `image ${name}`, { type: "file", accept: "image/*", required: false });
        return shape.length === 4 ? [text, image] : [text];
      });
    },
    async run(model, form) {
      const inputs = {};
      for (const [key, value] of form) {
        const name = key.slice(key.indexOf(" ") + 1);
        if (value.size) inputs[name] = [await asBase64(value)];
        else if (typeof value === "string" && value.trim()) inputs[name] = JSON.parse(value);
      }
      const { outputs } = await predict(model, { inputs });
      return plain(JSON.stringify(outputs).slice(0, 100_000));
    },
  },
};

const lastChosen = sessionStorage.getItem("model");
let shown = null;

function showResult(nodes) {
  for (const sound of byId("task-result").querySelectorAll("audio")) URL.revokeObjectURL(sound.src);
  byId("task-result").replaceChildren(...nodes);
}

const asFailure = (error) => [element("small", { className: "failed" }, error.message)];

export async function showPlayground({ models }) {
  syncOptions(byId("play-model"), models.map(({ id, task }) => [id, task ? `${id} (${task})` : id]));
  if (!shown && models.some(({ id }) => id === lastChosen)) byId("play-model").value = lastChosen;
  const model = models.find(({ id }) => id === byId("play-model").value);
  byId("nothing-to-play").hidden = Boolean(model);
  if (model) showChat(model, models);
  if (!model || ["id", "task", "context_length"].every((key) => shown?.[key] === model[key])) return;
  shown = model;
  sessionStorage.setItem("model", model.id);
  const task = TASKS[model.task];
  byId("chat").hidden = Boolean(task);
  byId("task-form").hidden = !task;
  if (!task) return;
  showResult([]);
  byId("task-fields").replaceChildren();
  byId("task-fields").append(...(await Promise.resolve(task.fields(model)).catch(asFailure)));
}

byId("task-form").onsubmit = async (event) => {
  event.preventDefault();
  const model = shown;
  showResult([element("progress", { ariaLabel: "Working" })]);
  const nodes = await TASKS[model.task].run(model.id, new FormData(event.target)).catch(asFailure);
  if (model === shown) showResult(nodes);
};

// The model's text only ever becomes text nodes: nothing here parses HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const log = byId("log");
const promptBox = byId("prompt");
const settings = byId("settings");

let turns = [];
let attachments = [];  // data URLs, for the next message
let seesImages = false;
let running = null;  // the AbortController of the reply in progress

function showSettings(shown) {
  settings.hidden = !shown;
  byId("toggle-settings").setAttribute("aria-expanded", shown);
}

// The key lasts only as long as the tab.
const storageFor = (field) => (field.name === "key" ? sessionStorage : localStorage);

async function call(path, options = {}) {
  const key = settings.elements.key.value.trim();
  const headers = {"Content-Type": "application/json", ...(key && {Authorization: `Bearer ${key}`})};
  const response = await fetch(path, {...options, headers});
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    throw new Error("Enter a valid API key under Settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
    seesImages = model.input_modalities.includes("image");
    byId("attach").hidden = !seesImages;
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

// The conversation is kept in IndexedDB, since images would not fit localStorage.
const settled = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
const database = (async () => {
  const request = indexedDB.open("lockstep");
  request.onupgradeneeded = () => request.result.createObjectStore("chat");
  return settled(request);
})();
const chatStore = async (mode) => (await database).transaction("chat", mode).objectStore("chat");

async function saveTurns() {
  try {
    await settled((await chatStore("readwrite")).put(turns, "turns"));
  } catch (error) {
    showAttachments(`This browser does not keep the conversation: ${error.message}`);
  }
}

async function restoreTurns() {
  turns = (await settled((await chatStore("readonly")).get("turns"))) ?? [];
  for (const message of turns) {
    if (message.role === "user") showQuestion(message);
    else new ReplyView(message).draw();
  }
  log.scrollTop = log.scrollHeight;
}

const picture = (src) => Object.assign(new Image(), {src, alt: "An attached image"});

function showAttachments(problem) {
  const buttons = attachments.map((url, index) => {
    const button = Object.assign(document.createElement("button"), {type: "button", title: "Remove this image"});
    button.append(picture(url));
    button.addEventListener("click", () => {
      attachments.splice(index, 1);
      showAttachments();
    });
    return button;
  });
  byId("attachments").replaceChildren(...buttons, ...(problem ? [problem] : []));
}

async function attach(files) {
  let problem;
  for (const file of files) {
    if (!seesImages) {
      problem = "This model does not read images.";
    } else if (!byId("files").accept.split(",").includes(file.type)) {
      problem = `${file.name} is not a PNG, JPEG or WebP image.`;
    } else {
      const reader = new FileReader();
      reader.readAsDataURL(file);
      await new Promise((resolve) => reader.addEventListener("loadend", resolve));
      if (reader.error) problem = `${file.name} could not be read.`;
      else attachments.push(reader.result);
    }
  }
  showAttachments(problem);
}

function questionOf(text, images) {
  const parts = [...images.map((url) => ({type: "image_url", image_url: {url}})), {type: "text", text}];
  return {role: "user", content: images.length ? parts : text};
}

function showQuestion({content}) {
  const article = Object.assign(document.createElement("article"), {className: "user"});
  const parts = Array.isArray(content) ? content : [{text: content}];
  article.append(...parts.map((part) => part.text ?? picture(part.image_url.url)));
  log.append(article);
}

function requestBody(messages) {
  const {system, reasoning_effort: effort} = settings.elements;
  const body = {messages, stream: true, stream_options: {include_usage: true}};
  if (system.value.trim()) body.messages = [{role: "system", content: system.value}, ...messages];
  if (effort.value) body.reasoning_effort = effort.value;
  for (const field of settings.querySelectorAll("input[type=number]")) {
    if (field.value !== "") body[field.name] = Number(field.value);
  }
  return JSON.stringify(body);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Fenced code gets a block of its own; all other Markdown stays as it was written.
function withCodeBlocks(text) {
  return text.split(/\n?^```.*(?:\n|$)/m).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return Object.assign(document.createElement("pre"), {textContent: piece});
  });
}

class ReplyView {
  constructor(message = {role: "assistant", content: "", reasoning_content: ""}) {
    this.element = byId("reply").content.firstElementChild.cloneNode(true);
    this.message = message;
    this.footer = this.element.querySelector("footer");
    this.footer.textContent = "Waiting…";
    this.sent = performance.now();
    this.chunks = 0;
    log.append(this.element);
  }

  add(chunk) {
    if (chunk.error) throw new Error(chunk.error.message);
    this.seed = chunk.seed;
    this.usage = chunk.usage;
    const [choice] = chunk.choices;
    if (!choice) return;
    this.last = performance.now();
    this.first ??= this.last;
    this.chunks += 1;
    if (choice.finish_reason === "length") this.note = "cut off at the token limit";
    this.message.content += choice.delta.content ?? "";
    this.message.reasoning_content += choice.delta.reasoning_content ?? "";
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = undefined;
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    this.element.querySelector("details").hidden = !this.message.reasoning_content;
    this.element.querySelector(".reasoning").textContent = this.message.reasoning_content;
    this.element.querySelector(".content").replaceChildren(...withCodeBlocks(this.message.content));
    this.footer.textContent = [this.note, ...this.figures()].filter(Boolean).join(" · ");
    if (following) log.scrollTop = log.scrollHeight;
  }

  // The token counts come with the last chunk; until then there is only the clock.
  figures() {
    if (!this.chunks) return [];
    const wait = `first token in ${((this.first - this.sent) / 1000).toFixed(2)} s`;
    if (!this.usage) return [wait];
    const {completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details} = this.usage;
    const seconds = (this.last - this.first) / 1000;
    const speed = tokens > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tok/s`;
    return [`${tokens} tokens`, speed, wait, `${details.cached_tokens} of ${prompt} prompt tokens cached`,
            `seed ${this.seed}`];
  }

  interrupt(error) {
    const stopped = error.name === "AbortError";
    this.note = stopped ? "stopped" : error.message;
    this.footer.classList.toggle("error", !stopped);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send() {
  await restored;
  const [text, images] = [promptBox.value, attachments];
  if (running || !(text.trim() || images.length)) return;
  const question = questionOf(text, images);
  const conversation = turns;
  promptBox.value = "";
  attachments = [];
  showAttachments();
  showQuestion(question);
  const reply = new ReplyView();
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    const options = {method: "POST", body: requestBody([...conversation, question]), signal: running.signal};
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) reply.add(chunk);
  } catch (error) {
    reply.interrupt(error);
  }
  if (reply.chunks) {
    conversation.push(question, reply.message);
    await saveTurns();
  } else if (conversation === turns) {
    // It was never answered, so it can be sent again.
    promptBox.value ||= text;
    attachments.unshift(...images);
    showAttachments();
  }
  reply.draw();
  setRunning(null);
  promptBox.focus();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
promptBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({target}) => {
  attach([...target.files]);
  target.value = "";
});
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
for (const [type, source] of [["paste", "clipboardData"], ["drop", "dataTransfer"]]) {
  document.addEventListener(type, (event) => {
    // Office programs put a picture of the text beside the text itself.
    if (!event[source].files.length || (type === "paste" && event[source].types.includes("text/rtf"))) return;
    event.preventDefault();
    attach([...event[source].files]);
  });
}
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  saveTurns();
  log.replaceChildren();
  promptBox.focus();
});
byId("toggle-settings").addEventListener("click", () => showSettings(settings.hidden));
settings.addEventListener("submit", (event) => event.preventDefault());
settings.addEventListener("change", ({target}) => {
  storageFor(target).setItem(`lockstep.${target.name}`, target.value);
  if (target.name === "key") showModel();
});

for (const field of settings.elements) field.value = storageFor(field).getItem(`lockstep.${field.name}`) ?? "";
showModel();
const restored = restoreTurns().catch((error) => showAttachments(`The last conversation is lost: ${error.message}`));

// Keeps the page's live parts up to date, sends its buttons' requests, and follows a job's output.

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const OUTPUT_AT_A_TIME = 2 << 20;
const [STDERR, HEADING] = [2, 3];

const notice = document.getElementById("notice");
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
let updatedAt = new Date();
let latestRefresh = 0;

function tell(kind, text) {
  // An alert is read out again whenever it changes.
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
  document.body.dataset.trouble = kind;
}

const explain = ({ message, hint }) => `${message[0].toUpperCase()}${message.slice(1)}${hint && `; ${hint}`}.`;

// In place, so that focus, typing and what is unfolded stay, and the water moves.
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data || (old.data = fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
  has.forEach((child, at) => (had[at] ? morph(had[at], child) : old.append(child)));
  had.slice(has.length).forEach((child) => child.remove());
}

async function refresh() {
  const turn = ++latestRefresh;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) return tell("stale", explain(await response.json()));
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (turn !== latestRefresh) return;
    for (const part of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      if (fresh) morph(part, fresh);
    }
    updatedAt = new Date();
    if (document.body.dataset.trouble === "stale") tell("", "");
  } catch {
    const since = updatedAt.toLocaleTimeString();
    tell("stale", `The manager does not answer, so this is as of ${since}. Trying again. If it has restarted, run “weir ui” for a new link.`);
  }
}

async function keepFresh() {
  for (let took = 0; ; ) {
    // A page that is slow to make is asked for less often.
    await sleep(Math.min(Math.max(REFRESH_MS, 20 * took), PATIENCE_MS));
    const began = performance.now();
    if (!document.hidden) await refresh();
    took = performance.now() - began;
  }
}

document.addEventListener("click", async ({ target }) => {
  const { post, body, confirm: question, then } = target.closest("[data-post]")?.dataset ?? {};
  if (!post || (question && !confirm(question))) return;
  const response = await fetch(post, { method: "POST", body }).catch(() => null);
  if (!response) return tell("refused", "The manager does not answer. Check whether this was done once it is back.");
  if (then) return location.assign(then);
  response.ok ? tell("", "") : tell("refused", explain(await response.json()));
  refresh();
});

// Only the fields that are filled in, as there may be thousands.
for (const form of document.querySelectorAll("[data-as-typed]")) {
  const apply = (event) => {
    event.preventDefault();
    const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", `${location.pathname}?${query}`);
    refresh();
  };
  form.addEventListener("input", apply);
  form.addEventListener("submit", apply);
}

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("[name=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.select();
});

function* frames(buffer) {
  const view = new DataView(buffer);
  for (let at = 0; at < buffer.byteLength; ) {
    const length = view.getUint32(at + 1);
    yield [view.getUint8(at), new Uint8Array(buffer, at + 5, length)];
    at += 5 + length;
  }
}

// Colours and cursor movements mean nothing here.
const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").replace(/\r+\n?/g, "\n");

async function follow(output) {
  const [more, decoders] = [document.getElementById("more"), {}];
  const add = (text, className) => output.append(Object.assign(document.createElement("span"), { textContent: text, className }));
  for (let cursor = "", shown = 0; cursor !== null; ) {
    const response = await fetch(`${output.dataset.source}&${cursor}`).catch(() => null);
    if (response?.status >= 400 && response.status < 500) return add(explain(await response.json()), "heading");
    const page = response?.ok && (await response.arrayBuffer().catch(() => null));
    if (!page) {
      output.dataset.empty = "Its node does not answer. Trying again.";
      await sleep(REFRESH_MS);
      continue;
    }
    const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    for (const [kind, bytes] of frames(page)) {
      const text = plain((decoders[kind] ??= new TextDecoder()).decode(bytes, { stream: true }));
      add(text, { [STDERR]: "stderr", [HEADING]: "heading" }[kind] ?? "");
    }
    if (isAtEnd) output.scrollTop = output.scrollHeight;
    cursor = response.headers.get("weir-next");
    shown += page.byteLength;
    if (shown > OUTPUT_AT_A_TIME && cursor !== null) {
      more.hidden = false;
      await new Promise((go) => more.addEventListener("click", go, { once: true }));
      [more.hidden, shown] = [true, 0];
      output.replaceChildren();
    }
  }
  output.dataset.empty = "It printed nothing.";
}

if (document.querySelector("[data-live]")) keepFresh();
document.querySelectorAll("#output").forEach(follow);

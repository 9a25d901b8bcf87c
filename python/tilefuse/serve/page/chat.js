// Text from the user, the model or the server enters the page only as text nodes, never as HTML.

const [model, key, clear, log, problem, form, text, send, stop] =
  ["model", "key", "clear", "messages", "problem", "form", "text", "send", "stop"].map((id) =>
    document.getElementById(id),
  );
let messages = [];
let controller = null;

async function ask(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.value) headers.Authorization = `Bearer ${key.value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    key.hidden = false;
    throw new Error("Enter this server's API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function showModel() {
  try {
    model.textContent = (await (await ask("v1/models")).json()).data[0].id;
    problem.textContent = "";
  } catch (error) {
    problem.textContent = error.message;
  }
}

async function* piecesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0].delta.content ?? "";
    }
  }
}

function show(role, content) {
  const element = Object.assign(document.createElement("p"), { className: role, textContent: content });
  log.append(element);
  log.scrollTop = log.scrollHeight;
  return element;
}

async function chat(content) {
  const history = messages;
  const question = { role: "user", content };
  const [asked, answer] = [show("user", content), show("assistant", "")];
  let reply = "";
  // Once a frame, since laying the page out for each piece would not keep up with a fast model.
  let frame = null;
  const paint = () => {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    answer.textContent = reply;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
    frame = null;
  };
  try {
    const body = JSON.stringify({ messages: [...history, question], stream: true });
    const response = await ask("v1/chat/completions", { method: "POST", body, signal: controller.signal });
    for await (const piece of piecesOf(response)) {
      reply += piece;
      frame ??= requestAnimationFrame(paint);
    }
  } catch (error) {
    if (error.name !== "AbortError") problem.textContent = error.message;
  }
  if (reply) {
    history.push(question, { role: "assistant", content: reply });
  } else {
    // Many templates want the roles to alternate, so a question without an answer is taken back.
    asked.remove();
    answer.remove();
    if (history === messages) text.value ||= content;
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = text.value;
  if (controller || !content.trim()) return;
  controller = new AbortController();
  [text.value, problem.textContent, send.hidden, stop.hidden] = ["", "", true, false];
  await chat(content);
  [controller, send.hidden, stop.hidden] = [null, false, true];
  text.focus();
});

text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

stop.addEventListener("click", () => controller?.abort());

clear.addEventListener("click", () => {
  controller?.abort();
  messages = [];
  log.replaceChildren();
  problem.textContent = "";
});

key.addEventListener("change", showModel);
showModel();

// A conversation, with each reply's tokens and figures.

import { button, field, html, numberInput, numberOf, show } from "../page/dom.js";
import { ReplyCard } from "../reply/reply-card.js";
import { state } from "../server/state.js";
import { colourSwitch, composer } from "./composer.js";
import { welcome } from "./welcome.js";

const LONG_MESSAGE_LINES = 6;
const NEAR_END_PIXELS = 80;

export function chatView() {
  const log = html("div.conversation");
  const options = chatOptions();
  let history = [];

  async function send(text, signal) {
    const conversation = history;
    const asked = { role: "user", content: text };
    const card = new ReplyCard(state.model, options.request([...conversation, asked]));
    box.input.value = "";
    log.querySelector(".welcome")?.remove();
    log.append(userMessage(text), card.element);
    scrollToEnd();
    const reply = await card.run(signal, (draw) => (view.hidden ? draw() : following(draw)));
    if (reply.content || reply.reasoning) {
      const { content, reasoning } = reply;
      conversation.push(asked, {
        role: "assistant",
        content,
        reasoning_content: reasoning || null,
      });
    } else if (conversation === history) {
      // Nothing was answered, so the prompt comes back to be sent again.
      box.input.value ||= text;
    }
  }

  function tryExample(prompt) {
    box.input.value = prompt;
    box.form.requestSubmit();
    box.input.focus({ preventScroll: true });
  }

  function reset() {
    box.stop();
    history = [];
    show(log, welcome(tryExample));
  }

  const tools = [colourSwitch(), options.element, button("New chat", reset, { class: "quiet" })];
  const box = composer({ label: "Message", action: "Send", rows: 1, tools, send });
  const view = html("section.chat", html("h1.unseen", "Chat"), log, html("div.dock", box.form));
  reset();
  return view;
}

function chatOptions() {
  const system = html("textarea", { rows: 2 });
  const temperature = numberInput({ min: 0, step: "any", placeholder: "Recipe's" });
  const maxTokens = numberInput({ min: 1, placeholder: "No limit" });
  const fields = html(
    "div.card.stack",
    field("System prompt", system),
    html("div.columns", field("Temperature", temperature), field("Max tokens", maxTokens)),
  );
  const element = html("details.popup", html("summary", "Options"), fields);
  document.addEventListener("click", (event) => (element.open &&= element.contains(event.target)));
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    element.open = false;
    element.firstChild.focus();
  });

  function request(messages) {
    element.open = false;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    return {
      model: state.model,
      messages: [...opening, ...messages],
      temperature: numberOf(temperature),
      max_tokens: numberOf(maxTokens),
    };
  }
  return { element, request };
}

function userMessage(text) {
  const lines = text.trim().split("\n");
  if (lines.length <= LONG_MESSAGE_LINES) return html("div.asked", text);
  const more = html("span.muted", ` (${lines.length - 1} more lines)`);
  return html("details.asked", html("summary", lines[0], more), lines.slice(1).join("\n"));
}

function scrollToEnd() {
  window.scrollTo(0, document.documentElement.scrollHeight);
}

/** Keeps the newest text in sight, unless the reader has scrolled away from it. */
function following(draw) {
  const below = document.documentElement.scrollHeight - window.scrollY - window.innerHeight;
  draw();
  if (below < NEAR_END_PIXELS) scrollToEnd();
}

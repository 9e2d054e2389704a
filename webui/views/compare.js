// One prompt, with speculation off and then on.

import { summary } from "../compare/summary.js";
import { inFormWords } from "../models/words.js";
import { button, field, html, notice, numberInput, numberOf, show } from "../page/dom.js";
import { enter, remembered } from "../page/storage.js";
import { ReplyCard } from "../reply/reply-card.js";
import { Reply } from "../reply/reply.js";
import { get, wasAborted } from "../server/api.js";
import { state } from "../server/state.js";
import { colourSwitch, composer } from "./composer.js";
import { EXAMPLES } from "./examples.js";

// For a model whose recipe has speculation off.
const SWITCHED_ON = { spec_type: "auto", draft_max: 32 };

export function compareView() {
  const setting = (name, limits) =>
    remembered(`compare.${name}`, numberInput({ ...limits, required: true }));
  const temperature = setting("temperature", { min: 0, step: "any", value: 0 });
  const seed = setting("seed", { min: 0, value: 1 });
  const maxTokens = setting("maxTokens", { min: 2, value: 256 });
  const outcome = html("div.outcome", { role: "status" });
  const pair = html("div.pair");

  async function send(prompt, signal) {
    const request = {
      model: state.model,
      messages: [{ role: "user", content: prompt }],
      temperature: numberOf(temperature),
      seed: numberOf(seed),
      max_tokens: numberOf(maxTokens),
      // Otherwise the second run could copy its drafts from the first one's answer.
      use_history: false,
      cache_prompt: false,
    };
    show(pair);
    show(outcome, notice("plain", "Running one after the other, so that they share no time…"));
    try {
      show(outcome, await compare(request, signal, pair));
    } catch (error) {
      show(outcome, wasAborted(error) ? unfinished() : notice("bad", inFormWords(error.message)));
    }
  }

  const tools = [
    field("Temperature", temperature),
    field("Seed", seed),
    field("Max tokens", maxTokens),
    colourSwitch(),
  ];
  const box = composer({ label: "Prompt", action: "Compare", rows: 3, tools, send });
  box.input.value = EXAMPLES[0].prompt;
  remembered("compare.prompt", box.input);
  const example = ({ title, prompt }) => button(title, () => enter(box.input, prompt));
  const intro =
    "The same prompt and seed, twice. Neither run can use a cache or an earlier answer.";
  return html(
    "section.compare.stack",
    html(
      "header.intro",
      html("div", html("h1", "Compare"), html("p.muted", intro)),
      html("div.actions", EXAMPLES.map(example)),
    ),
    box.form,
    outcome,
    pair,
  );
}

function unfinished() {
  return notice("plain", "There is no comparison, since a run did not end.");
}

async function compare(request, signal, pair) {
  const status = async () =>
    (await get("stats?recent=0")).models.find((each) => each.model_name === request.model);
  async function run(title, speculative_config) {
    const reply = new Reply();
    const card = new ReplyCard(title, reply);
    pair.append(card.element);
    await card.run({ ...request, speculative_config }, signal);
    return reply.error || reply.finish === "stopped" ? null : reply;
  }

  const earlier = (await status())?.totals.requests ?? 0;
  const off = await run("Speculation off", { spec_type: "none" });
  if (!off) return unfinished();
  // The first run has loaded the model, so its drafters are known by now.
  const drafts = (await status()).info?.drafters.length;
  const on = await run("Speculation on", drafts ? null : SWITCHED_ON);
  if (!on) return unfinished();
  const { totals, load } = await status();
  return summary(off, on, totals.requests - earlier + load.running > 2);
}

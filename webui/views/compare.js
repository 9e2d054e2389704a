// One prompt, with speculation off and then on.

import { button, field, html, notice, numberInput, numberOf, show } from "../page/dom.js";
import { count, plural, speed, times } from "../page/format.js";
import { meter } from "../reply/figures.js";
import { ReplyCard } from "../reply/reply-card.js";
import { post } from "../server/api.js";
import { state, statusOf } from "../server/state.js";
import { colourSwitch, composer } from "./composer.js";
import { EXAMPLES } from "./examples.js";

// For a model whose recipe has speculation off.
const SWITCHED_ON = { spec_type: "auto", draft_max: 32 };

export function compareView() {
  const temperature = numberInput({ min: 0, step: "any", value: 0, required: true });
  const seed = numberInput({ min: 0, value: 1, required: true });
  const maxTokens = numberInput({ min: 2, value: 256, required: true });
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
      show(outcome, notice("bad", error.message));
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
  const example = ({ title, prompt }) => button(title, () => (box.input.value = prompt));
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

async function compare(request, signal, pair) {
  const { model: before } = await post("load", { model_name: request.model });
  const runs = [
    ["Speculation off", { spec_type: "none" }],
    ["Speculation on", before.info?.drafters.length ? null : SWITCHED_ON],
  ];
  const replies = [];
  for (const [title, speculative_config] of runs) {
    const card = new ReplyCard(title, { ...request, speculative_config });
    pair.append(card.element);
    const reply = await card.run(signal);
    if (!reply.figures) return notice("plain", "There is no comparison, since a run did not end.");
    replies.push(reply);
  }
  const after = statusOf(request.model);
  const others = after.totals.requests - before.totals.requests - runs.length + after.load.running;
  return summary(...replies, others > 0);
}

function summary(off, on, disturbed) {
  const [plain, drafted] = [off.tokensPerSecond, on.tokensPerSecond];
  const ratio = plain && drafted ? drafted / plain : null;
  const bar = (label, series, value) =>
    meter(label, `${speed(value)} tokens/s`, [[series, value / Math.max(plain, drafted, 1e-9)]]);
  return html(
    "div.card.summary",
    html("div.headline", html("b", { "data-figure": "ratio" }, times(ratio)), "measured speedup"),
    html(
      "div.stack",
      bar("Speculation off", "plain", plain),
      bar("Speculation on", "useful", drafted),
    ),
    html(
      "div.stack",
      agreement(off.tokenIds, on.tokenIds),
      disturbed && notice("warn", "Other requests ran meanwhile, and took some of the time."),
    ),
  );
}

function agreement(off, on) {
  let same = 0;
  while (same < off.length && off[same] === on[same]) same++;
  if (same === off.length && same === on.length) {
    return notice("good", html("b", "The texts match"), `, all ${plural(same, "token")}.`);
  }
  return notice(
    "warn",
    html("b", `The texts differ from token ${count(same + 1)}.`),
    " The model chose every token of both. A wider pass rounds differently, which can tip a near " +
      "tie; on a CPU, the recipe option batch_invariant prevents that.",
  );
}

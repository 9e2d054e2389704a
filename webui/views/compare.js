// One prompt, with speculation off and then on, and if asked once more with what has been learned.

import { summary } from "../compare/summary.js";
import { button, field, html, notice, numberInput, numberOf, show } from "../page/dom.js";
import {
  enter,
  recall,
  recallRecord,
  remember,
  rememberRecord,
  remembered,
} from "../page/storage.js";
import { failure } from "../page/words.js";
import { ReplyCard } from "../reply/reply-card.js";
import { Reply } from "../reply/reply.js";
import { get } from "../server/api.js";
import { state } from "../server/state.js";
import { colourSwitch, composer } from "./composer.js";
import { EXAMPLES } from "./examples.js";

// For a model whose recipe has speculation off.
const SWITCHED_ON = { spec_type: "auto", draft_max: 32 };
const TITLES = ["Speculation off", "Speculation on", "With what it has learned"];
const KEPT = "compare.result";

export function compareView() {
  const setting = (name, limits) =>
    remembered(`compare.${name}`, numberInput({ ...limits, required: true }));
  const temperature = setting("temperature", { min: 0, step: "any", value: 0 });
  const seed = setting("seed", { min: 0, value: 1 });
  const maxTokens = setting("maxTokens", { min: 2, value: 256 });
  const learned = html("input", { type: "checkbox" });
  learned.checked = recall("compare.learned") === "on";
  learned.addEventListener("change", () =>
    remember("compare.learned", learned.checked ? "on" : ""),
  );
  const outcome = html("div.outcome", { role: "status" });
  const pair = html("div.pair");
  // { model, replies, disturbed }. The last is absent unless all the runs ended.
  let result = recallRecord(KEPT);
  const keep = () => rememberRecord(KEPT, result, { lasting: false });
  const conclude = () =>
    show(outcome, "disturbed" in result ? summary(result.replies, result) : unfinished());
  if (result) {
    result.replies = result.replies.map(Reply.revive);
    show(
      pair,
      result.replies.map((reply, run) => new ReplyCard(TITLES[run], reply).element),
    );
    conclude();
  }
  window.addEventListener("pagehide", keep);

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
      result = { model: request.model, replies: [] };
      await compare(request, learned.checked, signal, pair, result);
      conclude();
    } catch (error) {
      show(outcome, failure(error));
    }
    keep();
  }

  const tools = [
    field("Temperature", temperature),
    field("Seed", seed),
    field("Max tokens", maxTokens),
    html(
      "label.check",
      { title: "A third run reads what the learned drafter knows from this key's requests." },
      learned,
      "Learned drafter",
    ),
    colourSwitch(),
  ];
  const box = composer({ label: "Prompt", action: "Compare", rows: 3, tools, send });
  box.input.value = EXAMPLES[0].prompt;
  remembered("compare.prompt", box.input);
  const example = ({ title, prompt }) => button(title, () => enter(box.input, prompt));
  const intro =
    "The same prompt and seed in each run. None uses a cache or copies an earlier answer.";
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

/** Fills in `result`. */
async function compare(request, learned, signal, pair, result) {
  const status = async () =>
    (await get("stats?recent=0")).models.find((each) => each.model_name === request.model);
  async function run(speculative_config, fields = {}) {
    const reply = new Reply();
    const card = new ReplyCard(TITLES[result.replies.length], reply);
    result.replies.push(reply);
    pair.append(card.element);
    await card.run({ ...request, speculative_config, ...fields }, signal);
    return !reply.error && reply.finish !== "stopped";
  }

  const earlier = (await status())?.totals.requests ?? 0;
  if (!(await run({ spec_type: "none" }))) return;
  // The first run has loaded the model, so its drafters are known by now.
  const drafts = (await status()).info?.drafters.length;
  const on = drafts ? null : SWITCHED_ON;
  if (!(await run(on))) return;
  if (learned && !(await run(on, { use_history: "learned" }))) return;
  const { totals, load } = await status();
  result.disturbed = totals.requests - earlier + load.running > result.replies.length;
}

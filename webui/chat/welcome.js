// What an empty chat shows: the idea in one picture, and prompts to try it on.

import { button, html } from "../page/dom.js";
import { EXAMPLES } from "../views/examples.js";

export function welcome(tryExample) {
  const example = ({ title, expect, prompt }) =>
    button([html("b", title), html("span.muted", expect)], () => tryExample(prompt), {
      class: "card example",
    });
  return html(
    "div.welcome",
    html("h2", "Several tokens for the price of one pass"),
    html(
      "p.muted",
      "A drafter proposes the next tokens. The model verifies them all in one pass, and keeps " +
        "only those that it would have written itself.",
    ),
    illustration(),
    html("div.examples", EXAMPLES.map(example)),
  );
}

function illustration() {
  const chip = (kind) => (text) => html(`span.chip.${kind}`, text);
  const right = ["return", "self", "."];
  const step = (title, remark, ...chips) =>
    html("li", html("b", title), html("div.chips", chips), html("span.muted", remark));
  return html(
    "ol.illustration.card",
    { "aria-label": "An illustration of one pass" },
    step("Draft", "Five cheap draft tokens", [...right, "items", "[0]"].map(chip("drafted"))),
    step(
      "Verify",
      "One pass: three are accepted",
      right.map(chip("right")),
      ["items", "[0]"].map(chip("wrong")),
    ),
    step("Commit", "Those, and the model's own", right.map(chip("right")), chip("own")("heap")),
  );
}

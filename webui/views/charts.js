// Live charts of the chosen model, over the requests that the page's key may see.

import { LIVE_CHART, ratesOf, recordTotals } from "../charts/live-chart.js";
import { SPECULATION_CHARTS } from "../charts/speculation-charts.js";
import { html, showChanged } from "../page/dom.js";
import { count, duration, percent, plural } from "../page/format.js";
import { legend, tiles, verdict } from "../reply/figures.js";
import { isAdmin, lastHeard, onChange, state, statusOf } from "../server/state.js";

const CHARTS = [LIVE_CHART, ...SPECULATION_CHARTS];
const NARROWEST = 200;
const MOST_REQUESTS = 60;

export function chartsView() {
  const activity = html("p.muted");
  const totals = html("div.totals");
  const drafters = html("div");
  const canvases = CHARTS.map(() => html("div.canvas"));
  const view = html(
    "section.stack",
    html("header.intro", html("div", html("h1", "Charts"), activity)),
    totals,
    html(
      "div.chart-grid",
      CHARTS.map((chart, index) => chartCard(chart, canvases[index])),
    ),
    drafters,
  );

  function draw() {
    if (view.hidden || !state.stats) return;
    const status = statusOf(state.model);
    const requests = [...state.stats.recent, ...state.stats.running]
      .filter((each) => each.model_name === state.model && each.timings.predicted_per_second > 0)
      .slice(-MOST_REQUESTS);
    const sentence = activityText(status);
    showChanged(activity, sentence, () => sentence);
    showChanged(totals, [status?.totals, status?.info], () => totalsCard(status));
    showChanged(drafters, status?.totals ?? null, () => drafterTable(status));
    CHARTS.forEach((chart, index) => {
      const width = Math.max(NARROWEST, canvases[index].clientWidth);
      const isUnknown = chart.live && state.problem !== null;
      const rates = chart.live && !isUnknown ? ratesOf(state.model, state.stats) : [];
      const data = { width, status, requests, rates, isUnknown };
      const empty = isUnknown
        ? "This is not known while the server gives no figures."
        : chart.empty;
      showChanged(canvases[index], data, () => chart.draw(data) ?? html("p.empty", empty));
    });
  }

  onChange(() => !state.problem && recordTotals(state.stats));
  onChange(draw);
  view.addEventListener("shown", draw);
  window.addEventListener("resize", draw);
  return view;
}

function chartCard(chart, canvas) {
  const caption = html("figcaption", html("h2", chart.title), html("p.muted", chart.about));
  return html("figure.card.chart", caption, canvas, legend(chart.legend));
}

function activityText(status) {
  if (state.problem) return lastHeard();
  if (!status) return "This model has not run since the server started.";
  const { totals, load } = status;
  const done = `${plural(totals.requests, "request")} and ${plural(totals.completion_tokens, "token")}`;
  const whose = isAdmin() ? "" : " from your key";
  return `${done}${whose} since the server started. Now ${load.running} running, ${load.waiting} waiting.`;
}

function totalsCard(status) {
  if (!status?.totals.tokens_per_second) return null;
  const { tokens_per_second, speculation } = status.totals;
  const speculating = status.info?.drafters.length !== 0;
  return html("div.card", tiles(tokens_per_second, speculation), verdict(speculation, speculating));
}

function drafterTable(status) {
  const records = Object.entries(status?.totals.speculation.by_drafter ?? {});
  if (!records.length) return null;
  const heads = ["Drafter", "Drafts", "Draft tokens", "Accepted", "Acceptance", "Overhead"];
  const row = ([name, record]) =>
    html(
      "tr",
      html("th", { scope: "row", "data-source": name }, html("span.swatch"), name),
      [record.drafts, record.draft_tokens, record.accepted_tokens].map((n) => html("td", count(n))),
      html("td", percent(record.acceptance_rate)),
      html("td", duration(record.overhead_ms)),
    );
  return html(
    "div.card.scrolls",
    html(
      "table.drafters",
      html(
        "thead",
        html(
          "tr",
          heads.map((text) => html("th", { scope: "col" }, text)),
        ),
      ),
      html("tbody", records.map(row)),
    ),
  );
}

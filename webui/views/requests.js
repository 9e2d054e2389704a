// Each recent request, whichever client sent it, and where its time went.

import { html, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { RequestRow, millisecondsOf } from "../requests/row.js";
import { isAdmin, lastHeard, onChange, state } from "../server/state.js";

export function requestsView() {
  const activity = html("p.muted");
  const filters = [
    filter("Of the model", "model_name", "All models"),
    filter("Of the key", "key", "All keys"),
  ];
  const list = html("div.requests");
  const empty = html("p.muted");
  let rows = new Map();

  function filter(label, key, all) {
    return { key, all, picker: html("select", { "aria-label": label, onchange: draw }) };
  }

  function draw() {
    if (view.hidden || !state.stats) return;
    const { recent, running } = state.stats;
    const ended = new Set(recent.map((each) => each.id));
    const going = state.problem ? [] : running.filter((each) => !ended.has(each.id));
    // A running request is listed once for each of its choices.
    const all = [...new Map([...recent, ...going].map((each) => [nameOf(each), each])).values()];
    for (const each of filters) offer(each, all);
    const isChosen = (request) =>
      filters.every(({ key, picker }) => !picker.value || picker.value === request[key]);
    const shown = all.filter(isChosen).reverse();
    const longest = Math.max(1, ...shown.map(millisecondsOf));
    rows = new Map(shown.map((each) => [nameOf(each), rows.get(nameOf(each)) ?? new RequestRow()]));
    for (const request of shown) rows.get(nameOf(request)).update(request, longest);
    showChanged(list, [...rows.keys()], () => [...rows.values()].map((row) => row.element));
    const none = all.length
      ? "No request matches."
      : "No request has come since the server started.";
    showChanged(empty, [none, shown.length], () => !shown.length && none);
    const sentence = activityText();
    showChanged(activity, sentence, () => sentence);
  }

  const pickers = html(
    "div.actions",
    filters.map((each) => each.picker),
  );
  const view = html(
    "section.stack",
    html("header.intro", html("div", html("h1", "Requests"), activity), pickers),
    html("div.card", list, empty),
  );
  onChange(draw);
  view.addEventListener("shown", draw);
  return view;
}

function nameOf({ id, ended_at }) {
  return `${id} ${ended_at}`;
}

function offer({ key, all, picker }, requests) {
  const chosen = picker.value;
  const values = [...new Set([chosen, ...requests.map((each) => each[key])])]
    .filter(Boolean)
    .sort();
  const option = (value) => html("option", { value, selected: value === chosen }, value || all);
  showChanged(picker, values, () => ["", ...values].map(option));
  picker.hidden = values.length < 2 && !chosen;
}

function activityText() {
  if (state.problem) return lastHeard();
  const { recent, models } = state.stats;
  const sum = (key) => models.reduce((total, { load }) => total + load[key], 0);
  const whose = isAdmin() ? "" : " from your key";
  const listed = `The last ${plural(recent.length, "request")}${whose}, newest first.`;
  return `${recent.length ? listed : ""} Now ${sum("running")} running, ${sum("waiting")} waiting.`;
}

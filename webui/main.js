// Starts the page, and shows the view that the address names.

import { guardControls } from "./page/guards.js";
import { mountKeyButton } from "./page/key-dialog.js";
import { mountBanner, mountModelBar } from "./page/model-bar.js";
import { mountThemeButton } from "./page/theme.js";
import { refresh, startPolling, state } from "./server/state.js";
import { chartsView } from "./views/charts.js";
import { chatView } from "./views/chat.js";
import { compareView } from "./views/compare.js";
import { modelsView } from "./views/models.js";
import { requestsView } from "./views/requests.js";

// Views are hidden, never dropped, so a reply goes on while another is looked at.
const views = new Map([
  ["#chat", chatView()],
  ["#compare", compareView()],
  ["#requests", requestsView()],
  ["#charts", chartsView()],
  ["#models", modelsView()],
]);

const scrollPositions = new Map();
let current = null;

function showView() {
  scrollPositions.set(current, window.scrollY);
  current = views.has(location.hash) ? location.hash : "#chat";
  for (const [address, view] of views) view.hidden = address !== current;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === current ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Foredraft`;
  }
  window.scrollTo(0, scrollPositions.get(current) ?? 0);
  views.get(current).dispatchEvent(new Event("shown"));
  state.showsRequests = ["#requests", "#charts"].includes(current);
  if (state.stats) refresh({ recipes: current === "#models" });
}

history.scrollRestoration = "manual";
guardControls();
document.querySelector("main").append(...views.values());
mountModelBar(document.querySelector("#model-bar"));
mountBanner(document.querySelector("#banner"));
mountKeyButton(document.querySelector("#page-tools"));
mountThemeButton(document.querySelector("#page-tools"));
window.addEventListener("hashchange", showView);
showView();
startPolling();

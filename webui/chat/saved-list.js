// The list of saved conversations.

import { confirmThen } from "../page/confirm.js";
import { button, html, iconButton, notice, openDialog, show } from "../page/dom.js";
import { plural } from "../page/format.js";
import { listConversations } from "./saved.js";

const BIN = "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13";

/** `open(id)` and `remove(id)` act on a choice. */
export function openSavedList({ currentId, open, remove }) {
  const search = html("input.home", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search titles",
  });
  const list = html("ul.saved");
  const where = html("small", "They are kept in this browser, not on the server.");
  const close = button("Close", () => dialog.close());
  const content = html("div.stack", search, list, where, html("div.actions", close));
  const dialog = openDialog("Conversations", content);

  function row({ id, title, updatedAt, turns }) {
    const when = new Date(updatedAt).toLocaleString([], {
      dateStyle: "medium",
      timeStyle: "short",
    });
    const choose = () => {
      dialog.close();
      open(id);
    };
    const ask = () =>
      confirmThen("Delete this conversation?", html("p", title), "Delete", () =>
        remove(id).then(draw),
      );
    const label = [html("b", title), html("span.muted", `${plural(turns, "turn")} · ${when}`)];
    return html(
      "li",
      button(label, choose, { "aria-current": id === currentId && "true" }),
      iconButton(`Delete ${title}`, BIN, ask),
    );
  }

  async function draw() {
    try {
      const all = await listConversations();
      const found = all.filter(({ title }) =>
        title.toLowerCase().includes(search.value.toLowerCase()),
      );
      const none = all.length ? "No title has these words." : "Nothing is saved yet.";
      show(list, found.length ? found.map(row) : html("li.muted", none));
    } catch (error) {
      show(
        list,
        html("li", notice("bad", `The browser's storage cannot be read: ${error.message}`)),
      );
    }
  }

  search.addEventListener("input", draw);
  draw();
}

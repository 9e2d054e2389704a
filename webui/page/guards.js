// Rules that hold for every control on the page.

// Unlike a disabled button, a dimmed one keeps the focus.
const DIMMED = '[aria-disabled="true"], .chat:has([aria-busy="true"]) .when-idle';
const CONTROLS = "a[href], button, input, select, textarea, summary";
const TOUCH = matchMedia("(pointer: coarse)");

export function guardControls() {
  const ignoreIdleClick = (event) => {
    // The first click may have turned Send into Stop, or put a dialog's button under the pointer.
    const isSecond = event.detail > 1 && event.target.closest("button:not([data-repeats])");
    if (!isSecond && !event.target.closest(DIMMED)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  // The browser cannot point at a bad field that is folded away, and would say nothing.
  const unfold = (event) => event.target.closest("details")?.setAttribute("open", "");
  document.addEventListener("click", ignoreIdleClick, true);
  document.addEventListener("invalid", unfold, true);
  keepFocus();
}

/** When the focused control goes, the focus moves to one nearby, not to the top of the page. */
function keepFocus() {
  // The control and what it lay in, innermost first.
  let trail = [];
  document.addEventListener("focusin", (event) => (trail = event.composedPath().slice(0, -4)));
  document.addEventListener("pointerdown", () => (trail = []), true);

  function mend() {
    const { activeElement, body } = document;
    const isLost = activeElement === body || !isUsable(activeElement);
    // On a touch screen, a field that gets the focus brings up the keyboard.
    if (!trail.length || !isLost || !document.hasFocus() || TOUCH.matches) return;
    successorOf(trail)?.focus({ preventScroll: true });
  }
  const changes = { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] };
  new MutationObserver(mend).observe(document.body, changes);
}

function isUsable(element) {
  return element.checkVisibility() && !element.matches(":disabled");
}

/** A part of the page names the control that takes over within it by the class `home`. */
function successorOf([control, ...around]) {
  const front =
    [...document.querySelectorAll("dialog[open]")].at(-1) ??
    document.querySelector("main > :not([hidden])");
  if (isUsable(control)) return control;
  const first = (place, selector) => [...place.querySelectorAll(selector)].find(isUsable);
  const homes = [...around.filter((place) => front.contains(place)), front].map((place) =>
    first(place, ".home"),
  );
  return homes.find(Boolean) ?? first(front, CONTROLS);
}

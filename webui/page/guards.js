// Rules that hold for every control on the page.

export function guardControls() {
  // The first click may have turned Send into Stop, or put a dialog's button under the pointer.
  const ignoreSecondClick = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not([data-repeats])")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  // The browser cannot point at a bad field that is folded away, and would say nothing.
  const unfold = (event) => event.target.closest("details")?.setAttribute("open", "");
  document.addEventListener("click", ignoreSecondClick, true);
  document.addEventListener("invalid", unfold, true);
}

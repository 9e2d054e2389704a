// Keeps the end of the conversation in sight, unless the reader has scrolled away from it.

const NEAR_END_PIXELS = 60;
// The figures beside a short answer can be taller than the screen, and the answer comes first.
const LEAST_TEXT_PIXELS = 260;

export function follower(view, dock) {
  const root = document.documentElement;
  const top = document.querySelector(".top");
  let following = true;
  let lastY = 0;

  function notePosition() {
    if (view.hidden) return;
    const below = root.scrollHeight - window.scrollY - window.innerHeight;
    // Only scrolling up lets go: the end also moves away when the text grows.
    if (below < NEAR_END_PIXELS) following = true;
    else if (window.scrollY < lastY) following = false;
    lastY = window.scrollY;
  }

  function keepUp() {
    notePosition();
    if (!following || view.hidden) return;
    const textEnd = view.querySelector(".turn:last-child footer")?.getBoundingClientRect().bottom;
    const room = Math.min(top.offsetHeight + LEAST_TEXT_PIXELS, dock.getBoundingClientRect().top);
    window.scrollTo(0, textEnd === undefined ? 0 : window.scrollY + textEnd - room);
    lastY = window.scrollY;
  }

  function toEnd() {
    [following, lastY] = [true, 0];
    keepUp();
  }

  window.addEventListener("scroll", notePosition);
  view.addEventListener("shown", keepUp);
  // A message box or a banner that grows would cover the last lines.
  const observer = new ResizeObserver(keepUp);
  for (const element of [dock, top]) observer.observe(element);
  return { keepUp, toEnd };
}

// The viewer. It reads the page's own elements, and writes only text and image addresses.
const viewer = document.getElementById("viewer");
const [pinnedPane, shownPane, trainingPane] = viewer.querySelectorAll("figure");
const headings = [...document.querySelectorAll("#grid th.weights")];
const cells = [...document.querySelectorAll("#grid tr.seed")].map(row => [...row.querySelectorAll("td.cell")]);
let row = 0, column = 0, pinned = null;

function showIn(pane, index) {
  const link = cells[row][index].querySelector("a"), image = pane.querySelector("img");
  const file = headings[index].querySelector(".file")?.textContent;
  const lines = [headings[index].querySelector("b").textContent, file, link ? link.title : "no image"];
  pane.querySelector("figcaption").textContent = lines.filter(Boolean).join("\n");
  image.style.visibility = link ? "" : "hidden";
  if (!link) return;
  // A page that was copied without its folder has only the thumbnails.
  image.onerror = () => { image.onerror = null; image.src = link.querySelector("img").src; };
  image.src = link.href;
}

function show() {
  const cell = cells[row][column];
  viewer.querySelector("p").textContent = cell.parentElement.dataset.about;
  showIn(shownPane, column);
  pinnedPane.hidden = pinned === null;
  if (pinned !== null) showIn(pinnedPane, pinned);
  document.getElementById("pin").textContent = pinned === null ? "Keep for comparison (C)" : "Stop comparing (C)";
  const original = document.getElementById(`training-${cell.dataset.copies}`);
  trainingPane.hidden = !original || pinned !== null;
  if (original) {
    trainingPane.querySelector("img").src = original.src;
    trainingPane.querySelector("figcaption").textContent = original.alt;
  }
}

function move(down, right) {
  row = Math.max(0, Math.min(cells.length - 1, row + down));
  column = Math.max(0, Math.min(headings.length - 1, column + right));
}

const actions = {
  ArrowLeft: () => move(0, -1),
  ArrowRight: () => move(0, 1),
  ArrowUp: () => move(-1, 0),
  ArrowDown: () => move(1, 0),
  Home: () => move(0, -Infinity),
  End: () => move(0, Infinity),
  c: () => { pinned = pinned === null ? column : null; },
  Escape: () => viewer.close(),
};

function act(key, event) {
  const action = actions[key === "C" ? "c" : key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
  show();
}

document.addEventListener("keydown", event => viewer.open && act(event.key, event));
for (const button of viewer.querySelectorAll("button")) button.onclick = event => act(button.value, event);
cells.forEach((line, y) => line.forEach((cell, x) => cell.querySelector("a")?.addEventListener("click", event => {
  if (event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  [row, column] = [y, x];
  show();
  viewer.showModal();
})));

// Start at the recommended weights, or else the newest.
const start = headings.find(heading => heading.classList.contains("chosen")) ?? headings.at(-1);
const scroller = document.querySelector(".scroll");
if (start) scroller.scrollLeft = start.offsetLeft - scroller.clientWidth / 2;

// While the run goes on, but never under the reader's eyes and hands.
if (document.body.dataset.running) {
  let touched = Date.now();
  for (const kind of ["pointerdown", "keydown", "wheel"]) addEventListener(kind, () => { touched = Date.now(); });
  setInterval(() => { if (!viewer.open && Date.now() - touched > 60_000) location.reload(); }, 5_000);
}

// Filters, links and keys. All state is in the address after "#", so any view can be sent to someone.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const NEEDS_ATTENTION = new Set(["failed", "crashed", "timed-out", "not-run"]);
const PASSING = new Set(["passed", "flaky"]);
// The buttons that filter passes by whether they rest on a shim, with the value that each puts in the address.
const SHIM_BUTTONS = new Map([["shims", "yes"], ["no-shims", "no"]]);
const NO_FILTERS = { q: null, show: null, cause: null, shim: null };

const cells = new Map(data.cells.map((cell) => [cell.id, cell]));
const tiles = all(".cell");
const cellOf = (tile) => cells.get(new URLSearchParams(tile.getAttribute("href").slice(1)).get("cell"));
for (const tile of tiles) {
  tile.cell = cellOf(tile);
  tile.cell.tile = tile;
  tile.tabIndex = -1;
}
const suites = all(".suite").map((node) => ({
  node,
  rows: all("tbody tr", node).map((row) => ({ row, tiles: all(".cell", row) })),
}));

let state = {};
let filteredBy = null;
let opened = null;

const terms = () => (state.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
const outcomes = () => (state.show ?? "").split(",").filter(Boolean);
const visible = (tile) => !tile.classList.contains("out");

function searchable(cell) {
  cell.text ??= [cell.id, cell.outcome, cell.reason, cell.node, cell.nodes, cell.gpus, cell.shims, cell.notes, cell.skipped_modules]
    .concat(cell.checks.map((check) => [check.classname, check.name, check.message]))
    .flat()
    .join("\n")
    .toLowerCase();
  return cell.text;
}

function globOf(text) {
  return text.replace(/[.+^${}()|[\]\\]/g, "\\$&").replaceAll("?", "[^/]").replace(/\*+/g, "[^/]*");
}

// A term with a "*" or a "+axis=value" is a pattern, as on the command line. Any other term is searched for as text.
function matcher(term) {
  const [, start, further] = term.match(/^(.*?)((?:\+[a-z][\w-]*=[^+/]+)*)$/);
  const asText = (cell) => searchable(cell).includes(term);
  if (!further && !term.includes("*")) return asText;
  const name = new RegExp(`^${globOf(start || "*")}(/|$)`, "i");
  const axes = further.split("+").slice(1).map((pair) => pair.split("="));
  const values = axes.map(([axis, glob]) => [axis, new RegExp(`^${globOf(glob)}$`, "i")]);
  const withoutAxes = (cell) => (cell.axes ? cell.id.replace(/\+[^/]*$/, "") : cell.id);
  const asPattern = (cell) =>
    name.test(withoutAxes(cell)) && values.every(([axis, value]) => cell.axes?.[axis] && value.test(cell.axes[axis]));
  return (cell) => asPattern(cell) || (Boolean(further) && !cell.axes && asText(cell));
}

function filter() {
  const wanted = outcomes();
  const tests = terms().map(matcher);
  if (wanted.length) tests.push((cell) => wanted.includes(cell.outcome));
  if (state.shim) tests.push((cell) => PASSING.has(cell.outcome) && state.shim === (cell.shims ? "yes" : "no"));
  if (data.causes[state.cause]) {
    const blamed = new Set(data.causes[state.cause]);
    tests.push((cell) => blamed.has(cell.id));
  }
  for (const tile of tiles) tile.classList.toggle("out", !tests.every((test) => test(tile.cell)));
  for (const suite of suites) {
    for (const each of suite.rows) each.row.hidden = !each.tiles.some(visible);
    const first = suite.rows.find((each) => !each.row.hidden)?.tiles.find(visible);
    suite.node.hidden = !first;
    if (first) setTabStop(first);
  }
  const total = `${tiles.length.toLocaleString("en")} cell${tiles.length === 1 ? "" : "s"}`;
  const shown = tiles.filter(visible).length.toLocaleString("en");
  byId("shown").textContent = tests.length ? `${shown} of ${total}` : total;
  byId("clear").hidden = !tests.length;
  if (byId("search").value !== (state.q ?? "")) byId("search").value = state.q ?? "";
  for (const node of all("[data-outcome]")) node.setAttribute("aria-pressed", wanted.includes(node.dataset.outcome));
  for (const node of all("[data-cause]")) node.setAttribute("aria-pressed", node.dataset.cause === state.cause);
  for (const [id, value] of SHIM_BUTTONS) byId(id)?.setAttribute("aria-pressed", state.shim === value);
}

// Tab stops once in each grid; the arrow keys move inside it.
function setTabStop(tile) {
  const suite = tile.closest(".suite");
  if (suite.stop) suite.stop.tabIndex = -1;
  suite.stop = tile;
  tile.tabIndex = 0;
}

function show(id) {
  const panel = byId("details");
  const before = cells.get(opened);
  const cell = cells.get(id);
  opened = id;
  before?.tile.removeAttribute("aria-current");
  panel.hidden = !id;
  document.body.classList.toggle("open", Boolean(id));
  if (!id) return before?.tile.focus();
  const close = () => go({ cell: null });
  const unknown = () => [element("header", "", element("h2", "", `This run has no cell ${id}`), button("Close", close))];
  panel.replaceChildren(...(cell ? cellView(cell, terms(), close) : unknown()));
  panel.scrollTop = 0;
  cell?.tile.setAttribute("aria-current", "true");
  cell?.tile.scrollIntoView({ block: "nearest", inline: "nearest" });
  panel.focus({ preventScroll: true });
}

function draw() {
  const filters = JSON.stringify([state.q, state.show, state.cause, state.shim]);
  if (filters !== filteredBy) filter();
  filteredBy = filters;
  if ((state.cell ?? null) !== opened) show(state.cell ?? null);
}

function go(change) {
  state = Object.fromEntries(Object.entries({ ...state, ...change }).filter(([, value]) => value));
  draw();
  const address = "#" + new URLSearchParams(state).toString().replaceAll("%2F", "/");
  history["cell" in change ? "pushState" : "replaceState"](null, "", address);
}

function readAddress() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  draw();
}

function neighbour(tile, key) {
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  let candidates = tiles;
  if (key === "ArrowUp" || key === "ArrowDown") {
    const column = tile.parentElement.cellIndex;
    candidates = [...tile.closest("tbody").rows].map((row) => row.cells[column].firstElementChild).filter(Boolean);
  }
  candidates = candidates.filter((each) => each === tile || visible(each));
  return candidates[candidates.indexOf(tile) + step];
}

function nextFailure(step) {
  const here = cells.get(opened)?.tile;
  const stops = tiles.filter((tile) => tile === here || (visible(tile) && NEEDS_ATTENTION.has(tile.cell.outcome)));
  const next = here ? stops.at((stops.indexOf(here) + step) % stops.length) : stops.at(step > 0 ? 0 : -1);
  if (next) go({ cell: next.cell.id });
}

document.addEventListener("click", (event) => {
  const { outcome, cause } = event.target.closest("button")?.dataset ?? {};
  const link = event.target.closest('a[href^="#cell="]');
  if (outcome) {
    const others = outcomes().filter((each) => each !== outcome);
    go({ show: (outcomes().includes(outcome) ? others : [...others, outcome]).join(",") });
  } else if (cause) {
    go({ cause: cause === state.cause ? null : cause });
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go({ cell: cellOf(link).id });
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const tile = event.target.closest(".cell");
  if (event.target === byId("search")) {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    tiles.find(visible)?.focus();
  } else if (event.key === "Escape") go(opened ? { cell: null } : NO_FILTERS);
  else if (event.key === "/") byId("search").focus();
  else if (event.key === "n" || event.key === "p") nextFailure(event.key === "n" ? 1 : -1);
  else if (tile && event.key.startsWith("Arrow")) neighbour(tile, event.key)?.focus();
  else return;
  event.preventDefault();
});

byId("grids").addEventListener("focusin", ({ target }) => target.cell && setTabStop(target));
byId("grids").addEventListener("mouseover", ({ target }) => {
  if (target.cell) target.title ||= `${target.getAttribute("aria-label")}\n${target.cell.reason.slice(0, 300)}`.trim();
});
byId("search").addEventListener("input", ({ target }) => go({ q: target.value }));
for (const [id, value] of SHIM_BUTTONS) {
  byId(id)?.addEventListener("click", () => go({ shim: state.shim === value ? null : value }));
}
byId("clear").addEventListener("click", () => go(NO_FILTERS));
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
});
addEventListener("popstate", readAddress);
if (data.scan?.links.length) {
  byId("nodes").append(...nodesView(data.scan));
  byId("nodes").hidden = false;
}
readAddress();

// Filters, links and keys. All state is in the address after "#", so any view can be sent to someone.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const NEEDS_ATTENTION = new Set(["failed", "crashed", "timed-out", "not-run"]);
const PASSING = new Set(["passed", "flaky"]);
// The buttons that filter passes by whether they rest on a shim, with the value that each puts in the address.
const SHIM_BUTTONS = new Map([["shims", "yes"], ["no-shims", "no"]]);
const THEME_KEY = "trainmatrix-theme";
const NO_FILTERS = { q: null, show: null, cause: null, shim: null, check: null };
// Where the open cell covers the page, as in page.css.
const NARROW = matchMedia("(max-width: 860px)");

const cells = new Map(data.cells.map((cell) => [cell.id, cell]));
const causes = new Map(data.causes.map((ids, place) => [String(place), new Set(ids)]));
const tiles = all(".cell");
const cellOf = (tile) => cells.get(new URLSearchParams(tile.getAttribute("href").slice(1)).get("cell"));
for (const tile of tiles) {
  tile.cell = cellOf(tile);
  tile.cell.tile = tile;
  tile.cell.values = valuesOf(tile.cell.id);
  tile.tabIndex = -1;
}
const suiteNames = new Set(data.cells.map((cell) => cell.values?.get("suite").toLowerCase()));
const suites = all(".suite").map((node) => ({
  node,
  rows: all("tbody tr", node).map((row) => ({ row, tiles: all(".cell", row) })),
  groups: all("th[scope=colgroup]", node).map((heading) => ({ heading, span: heading.colSpan })),
}));

let state = {};
let filteredBy = null;
let opened = null;
let isTyping = false;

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

// A suite's name, or a term with a glob, a "/" or a "+", is a pattern, as on the command line, unless it is found only as
// text. A cell needs one of the patterns, and all the other terms.
function searchTests() {
  const patterns = [];
  const tests = [];
  for (const term of terms()) {
    const test = (suiteNames.has(term) || /[*?[/+]/.test(term)) && patternTest(term);
    const asText = (cell) => searchable(cell).includes(term);
    const isPattern = test && (data.cells.some((cell) => test(cell.values)) || !data.cells.some(asText));
    if (isPattern) patterns.push(test);
    else tests.push(asText);
  }
  return patterns.length ? [...tests, (cell) => patterns.some((test) => test(cell.values))] : tests;
}

// Rows and columns with no cell left are hidden, or a narrow screen would show only empty ones.
function fitGrid(suite) {
  const used = new Set();
  for (const each of suite.rows) {
    const shown = each.tiles.filter(visible);
    each.row.hidden = !shown.length;
    for (const tile of shown) used.add(tile.parentElement.cellIndex);
  }
  const first = suite.rows.find((each) => !each.row.hidden)?.tiles.find(visible);
  suite.node.hidden = !first;
  if (first) setTabStop(first);
  if (!suite.groups.length) return;
  for (const row of [suite.node.querySelector(".devices"), ...suite.rows.map((each) => each.row)]) {
    for (const square of [...row.cells].slice(1)) square.hidden = !used.has(square.cellIndex);
  }
  let column = 1;
  for (const { heading, span } of suite.groups) {
    const left = Array.from({ length: span }, () => column++).filter((each) => used.has(each)).length;
    heading.hidden = !left;
    heading.colSpan = left || 1;
  }
}

// The values of the list of checks that find this cell.
const checkChoices = ({ failed = [], known = [] }) => [...failed, ...known.map((name) => `known:${name}`)];

function filter() {
  const wanted = outcomes();
  const tests = searchTests();
  if (wanted.length) tests.push((cell) => wanted.includes(cell.outcome));
  if (state.shim) tests.push((cell) => PASSING.has(cell.outcome) && state.shim === (cell.shims ? "yes" : "no"));
  if (state.check) tests.push((cell) => checkChoices(cell).includes(state.check));
  if (causes.has(state.cause)) tests.push((cell) => causes.get(state.cause).has(cell.id));
  for (const tile of tiles) tile.classList.toggle("out", !tests.every((test) => test(tile.cell)));
  suites.forEach(fitGrid);
  const total = `${tiles.length.toLocaleString("en")} cell${tiles.length === 1 ? "" : "s"}`;
  const shown = tiles.filter(visible).length.toLocaleString("en");
  byId("shown").textContent = tests.length ? `${shown} of ${total}` : total;
  byId("clear").hidden = !tests.length;
  if (byId("search").value !== (state.q ?? "")) byId("search").value = state.q ?? "";
  if (byId("check")) byId("check").value = state.check ?? "";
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
  coverPage();
  if (!id) return before?.tile.focus();
  const close = () => go({ cell: null });
  const unknown = () => [element("header", "", element("h2", "", `This run has no cell ${id}`), button("Close", close))];
  fitPlots(panel.clientWidth - 2 * parseFloat(getComputedStyle(panel).paddingLeft));
  panel.replaceChildren(...(cell ? cellView(cell, terms(), close) : unknown()));
  panel.scrollTop = 0;
  cell?.tile.setAttribute("aria-current", "true");
  cell?.tile.scrollIntoView({ block: "nearest", inline: "nearest" });
  panel.focus({ preventScroll: true });
}

function coverPage() {
  document.querySelector("main").inert = Boolean(opened) && NARROW.matches;
}

// Tab goes round inside a panel that covers the page.
function tabAround(event) {
  const stops = all("a[href], button, summary", byId("details")).filter((node) => node.checkVisibility());
  const edges = event.shiftKey ? [stops[0], byId("details")] : [stops.at(-1)];
  if (!edges.includes(document.activeElement)) return;
  stops.at(event.shiftKey ? -1 : 0).focus();
  event.preventDefault();
}

function draw() {
  const filters = JSON.stringify(Object.keys(NO_FILTERS).map((key) => state[key]));
  if (filters !== filteredBy) filter();
  filteredBy = filters;
  if ((state.cell ?? null) !== opened) show(state.cell ?? null);
}

// Each change is one step of the history, and so is all that is typed in one go.
function go(change, typed = false) {
  state = Object.fromEntries(Object.entries({ ...state, ...change }).filter(([, value]) => value));
  draw();
  const address = "#" + new URLSearchParams(state).toString().replaceAll("%2F", "/");
  if (address !== (location.hash || "#")) history[typed && isTyping ? "replaceState" : "pushState"](null, "", address);
  isTyping = typed;
}

function readAddress() {
  isTyping = false;
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  draw();
}

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // A page in a sandbox, as CI servers show it, has none.
  }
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
  if (event.key === "Tab" && document.querySelector("main").inert) return tabAround(event);
  if (event.target === byId("check")) return;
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
byId("search").addEventListener("input", ({ target }) => go({ q: target.value }, true));
byId("search").addEventListener("blur", () => (isTyping = false));
byId("check")?.addEventListener("change", ({ target }) => go({ check: target.value }));
NARROW.addEventListener("change", coverPage);
for (const [id, value] of SHIM_BUTTONS) {
  byId(id)?.addEventListener("click", () => go({ shim: state.shim === value ? null : value }));
}
byId("clear").addEventListener("click", () => go(NO_FILTERS));
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, root.theme));
});
withStorage((storage) => (document.documentElement.dataset.theme = storage.getItem(THEME_KEY) ?? ""));
addEventListener("popstate", readAddress);
for (const node of all(".remark")) node.replaceChildren(...withLinks(node.textContent));
if (data.scan?.links.length) {
  byId("nodes").append(...nodesView(data.scan));
  byId("nodes").hidden = false;
}
readAddress();

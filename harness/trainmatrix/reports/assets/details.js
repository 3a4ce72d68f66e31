// The panel of one cell. Whatever came from a test is added as a text node, never as HTML.

const CHECKS_AT_ONCE = 200;
const LONGEST_OPEN_LIST = 6;
const URGENCY = { error: 0, failed: 0, passed: 1, skipped: 2 };

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

function button(words, action, className = "") {
  const node = element("button", className, words);
  node.type = "button";
  node.addEventListener("click", () => action(node));
  return node;
}

function mark(outcome) {
  const node = element("span", `mark ${outcome}`, data.marks[outcome] ?? "!");
  node.setAttribute("aria-hidden", "true");
  return node;
}

function fold(title, content, open = false) {
  const node = element("details", "", element("summary", "", title), content);
  node.open = open;
  return node;
}

function command(text) {
  const shown = element("pre", "", text);
  const copy = button("Copy", async (node) => {
    try {
      await navigator.clipboard.writeText(text);
      node.textContent = "Copied";
    } catch {
      // Pages served over plain HTTP have no clipboard.
      getSelection().selectAllChildren(shown);
      node.textContent = "Selected";
    }
    setTimeout(() => (node.textContent = "Copy"), 2000);
  });
  return element("div", "command", shown, copy);
}

function valueView(value) {
  const isText = (item) => typeof item === "string";
  if (isText(value)) return value;
  if (!Array.isArray(value) || !value.length || !value.every(isText)) return JSON.stringify(value, null, 1);
  const list = element("ul", "", value.map((item) => element("li", "", item)));
  return value.length > LONGEST_OPEN_LIST ? fold(`all ${value.length}`, list) : list;
}

function pairs(entries) {
  return element("dl", "", entries.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", valueView(value))]));
}

function withLinks(text) {
  return text.split(/(https?:\/\/[^\s<>"')]*[^\s<>"').,;:])/).map((part, place) => {
    if (place % 2 === 0) return part;
    return Object.assign(element("a", "", part), { href: part, rel: "noreferrer" });
  });
}

function rankName(rank) {
  return /^\d+$/.test(rank) ? `rank ${rank}` : rank;
}

function checkView(check) {
  const outcome = check.known_issue ? "known-issue" : check.outcome;
  const said = check.inconclusive ? "not judged" : outcome;
  const name = check.classname ? `${check.classname}::${check.name}` : check.name;
  const aside = element("span", "muted", `${said} · ${(check.seconds ?? 0).toFixed(2)} s`);
  return element(
    "div",
    "check",
    element("div", "title", mark(outcome), element("b", "", name), aside),
    check.known_issue && element("p", "", "Known issue: ", withLinks(check.known_issue)),
    check.message && element("pre", "", check.message),
    check.ranks && element("p", "muted", `On rank${check.ranks.length > 1 ? "s" : ""} ${check.ranks.join(", ")}`),
    check.again && command(check.again),
    check.measure && errorPlot(check.measure),
    check.losses && lossPlot(check.losses),
    check.profile && profilePlots(check.profile),
    check.tracked && pairs(Object.entries(check.tracked).map(([name, { value }]) => [name, value?.toPrecision(5) ?? "not finite"])),
    check.speed && pairs(Object.entries(check.speed).map(([name, { value, unit }]) => [name, `${Number(value.toPrecision(3))} ${unit}`])),
    check.evidence && pairs(Object.entries(check.evidence)),
    check.details && fold("Traceback and output", element("pre", "", check.details)),
  );
}

function checkViews(checks) {
  const rest = checks.slice(CHECKS_AT_ONCE);
  const more = rest.length && button(`Show more (${rest.length} left)`, (node) => node.replaceWith(...checkViews(rest)));
  return [...checks.slice(0, CHECKS_AT_ONCE).map(checkView), more].filter(Boolean);
}

function logView({ rank, path, text }) {
  const absent = "This page does not hold this log.";
  const content = element("pre", "", text == null ? absent : text || "(empty)");
  const file = Object.assign(element("a", "", "The whole log"), { href: `./${path.split("/").map(encodeURIComponent).join("/")}` });
  return fold([rankName(rank), " ", element("span", "muted", path)], [content, element("p", "", file)]);
}

function phaseFacts(phases) {
  const names = {
    start: phases.starts > 1 ? `starting the ranks, ${phases.starts} times` : "starting the ranks",
    cuda: "CUDA context",
    process_group: "forming process groups",
    shutdown: "shutting down",
  };
  return Object.entries(names).map(([key, name]) => phases[key] != null && [name, `${phases[key].toFixed(2)} s`]);
}

function attemptView(attempt, again, terms) {
  const facts = [
    attempt.nodes ? ["machines", attempt.nodes.join(", ")] : attempt.node && ["machine", attempt.node],
    attempt.gpus && ["GPUs", attempt.gpus.join(", ")],
    ...(attempt.phases ? phaseFacts(attempt.phases) : []),
    ...(attempt.shims ?? []).map((shim) => ["shim", shim]),
    ...(attempt.skipped_modules ?? []).map((module) => ["skipped whole, or for a missing package", module]),
    ...(attempt.speed ?? []).map((change) => ["against the baseline", change]),
    ...(attempt.notes ?? []).map((note) => ["note", note]),
  ].filter(Boolean);
  const sought = (check) => Number(terms.some((term) => check.name.toLowerCase().includes(term)));
  const checks = attempt.checks.toSorted((a, b) => sought(b) - sought(a) || URGENCY[a.outcome] - URGENCY[b.outcome]);
  const stacks = Object.entries(attempt.stacks);
  // The reason of a failed cell only repeats its first failed check, and that of a known issue its checks' issues.
  const repeated = { failed: "message", "known-issue": "known_issue" }[attempt.outcome];
  const repeats = checks.some((check) => check[repeated] && URGENCY[check.outcome] === 0);
  return element(
    "div",
    "body",
    element("p", "", element("b", "", attempt.outcome), attempt.seconds && ` in ${attempt.seconds.toFixed(1)} s`),
    attempt.reason && !repeats && element("pre", "", withLinks(attempt.reason)),
    again && command(again),
    facts.length && pairs(facts),
    stacks.length && element("h3", "", "Where each rank was"),
    stacks.map(([rank, stack]) => fold(rankName(rank), element("pre", "", stack), stacks.length <= 2)),
    checks.length && element("h3", "", "Checks"),
    checkViews(checks),
    attempt.left_out &&
      element("p", "muted", `Checks left out of this page for size: ${attempt.left_out.toLocaleString("en")}. results.json holds them all.`),
    attempt.logs.length && element("h3", "", "Logs"),
    attempt.logs.map(logView),
  );
}

function cellView(cell, terms, close) {
  const body = attemptView(cell, cell.again, terms);
  (cell.earlier ?? []).forEach((attempt, place) => {
    body.append(element("h3", "", `Earlier attempt ${place + 1}`), element("div", "attempt", attemptView(attempt, null, terms)));
  });
  return [element("header", "", mark(cell.outcome), element("h2", "", cell.id), button("Close", close)), body];
}

// A scan's nodes by nodes: each link that was tested, with what was seen on it.

const MOST_NODES = 48;
const LINK_MARKS = { passed: ["passed", "✓"], slow: ["flaky", "S"], wrong: ["failed", "✗"], hung: ["timed-out", "T"] };

// Of a large scan: the suspects, their partners, and then as many others as fit.
function nodesToDraw(scan) {
  const named = new Set([...scan.suspects, ...scan.undecided].flatMap((each) => each.nodes));
  const partners = scan.links.filter((link) => link.nodes.some((node) => named.has(node))).flatMap((link) => link.nodes);
  const chosen = new Set([...new Set([...named, ...partners, ...scan.nodes])].slice(0, MOST_NODES));
  return scan.nodes.filter((node) => chosen.has(node));
}

function linkView(link) {
  const [kind, sign] = LINK_MARKS[link.result];
  const speed = link.bandwidth ? `${Number(link.bandwidth.toPrecision(2))}` : "";
  const node = element("a", "link", element("span", `mark ${kind}`, sign), element("small", "", speed));
  node.href = `#cell=${encodeURIComponent(link.cells.at(-1))}`;
  node.title = `${link.nodes.join(" and ")}: ${link.result}${speed && `, ${speed} GB/s`}`;
  node.setAttribute("aria-label", node.title);
  return node;
}

function nodesView(scan) {
  const nodes = nodesToDraw(scan);
  const key = (...ends) => JSON.stringify(ends.toSorted());
  const links = new Map(scan.links.map((link) => [key(...link.nodes), link]));
  const blamed = new Set(scan.suspects.filter((each) => each.nodes.length === 1).map((each) => each.nodes[0]));
  const heading = (node, scope) =>
    Object.assign(element("th", blamed.has(node) ? "blamed" : "", element("span", "", node)), { scope });
  const square = (row, column) => {
    const link = links.get(key(row, column));
    return element("td", row === column ? "same" : "", link && linkView(link));
  };
  const table = element(
    "table",
    "",
    element("thead", "", element("tr", "", element("td", ""), nodes.map((node) => heading(node, "col")))),
    element("tbody", "", nodes.map((row) => element("tr", "", heading(row, "row"), nodes.map((column) => square(row, column))))),
  );
  const legend = Object.entries(LINK_MARKS).map(([result, [, sign]]) => `${sign} ${result}`).join(" · ");
  const part = nodes.length < scan.nodes.length ? ` These are ${nodes.length} of ${scan.nodes.length.toLocaleString("en")} nodes, with the suspects and their partners.` : "";
  const caption = `${legend} · blank: not tested. Numbers are the bus bandwidth of an all-reduce in GB/s. A blamed node is marked.${part}`;
  return [element("div", "scroll", table), element("p", "muted keys", caption)];
}

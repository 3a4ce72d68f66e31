// The command line's patterns. They must match what `CellPattern` in trainmatrix_kit/wire/names.py matches.

const AXES = ["suite", "strategy", "precision", "devices"];
const FURTHER = String.raw`((?:\+[a-z][a-z0-9_-]*=[^+/]+)*)`;
const CELL_NAME = new RegExp(`^([^/]+)/([^/]+)/([^/]+)/([1-9][0-9]{0,5})${FURTHER}$`);
const PATTERN = new RegExp(`^(.*?)${FURTHER}$`, "s");

const axisPairs = (suffix) => suffix.split("+").slice(1).map((pair) => pair.match(/^([^=]*)=(.*)$/s).slice(1));

// Every axis of a cell, or null for a suite that was merged from another tool.
function valuesOf(id) {
  const found = id.match(CELL_NAME);
  return found && new Map([...AXES.map((axis, place) => [axis, found[place + 1]]), ...axisPairs(found[5])]);
}

function globTest(glob) {
  const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const source = glob.replace(/\[(!?)(\]?[^\]]*)\]|\*+|./gs, (piece, not, members) => {
    if (members) return `[${not && "^"}${escaped(members)}]`;
    return piece[0] === "*" ? ".*" : piece === "?" ? "." : escaped(piece);
  });
  let expression = null;
  try {
    expression = new RegExp(`^${source}$`, "s");
  } catch {
    // A range such as [9-1] has no member.
  }
  return (value) => value !== undefined && (glob === value.toLowerCase() || Boolean(expression?.test(value.toLowerCase())));
}

function globsOf(written) {
  const parts = written.split("/");
  const globs = AXES.map((axis, place) => [axis, parts[place]?.trim() || "*"]);
  return globs.map(([axis, glob]) => [axis, axis === "precision" && Object.hasOwn(data.aliases, glob) ? data.aliases[glob] : glob]);
}

// Takes text in lower case, and gives a test of a cell's values.
function patternTest(text) {
  const written = text.replace(/\/+$/, "");
  if (written.split("/").length > AXES.length) return () => false;
  const [, start, further] = written.match(PATTERN);
  // A strategy may itself be called `a+b=c`.
  const readings = [[...globsOf(start), ...axisPairs(further)], ...(further ? [globsOf(written)] : [])];
  const tests = readings.map((globs) => globs.map(([axis, glob]) => [axis, globTest(glob), axis === "nodes" && glob === "1"]));
  const fits = (values, [axis, test, isOneNode]) => test(values.get(axis)) || (isOneNode && !values.has(axis));
  return (values) => Boolean(values) && tests.some((reading) => reading.every((each) => fits(values, each)));
}

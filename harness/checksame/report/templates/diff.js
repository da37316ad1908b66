const data = JSON.parse(byId("data").textContent);
const tensors = data.tensors.map(([step, layer, name, mark, error, limit, lines, stack]) => (
  { step, layer, name, mark, error, limit, lines, stack, column: stack ? `${stack.slice(0, 3)} ${layer}` : layer }));
const SEVERITY = Object.keys(data.marks), ORDER = "=.~?-!XN", LISTED = 300, LEFT = 64, TOP = 18;
const ascending = (field) => [...new Set(tensors.map((t) => t[field]))].sort((a, b) => (a ?? Infinity) - (b ?? Infinity));
// An encoder's layers get columns of their own, before the decoder's.
const byLayer = (a, b) => b.stack.localeCompare(a.stack) || (a.layer ?? Infinity) - (b.layer ?? Infinity) || 0;
const steps = ascending("step"), layers = [...new Set([...tensors].sort(byLayer).map((t) => t.column))];
const labelWidth = tensors.some((t) => t.stack) ? 44 : 30;
const rowOf = new Map(steps.map((step, at) => [step, at])), columnOf = new Map(layers.map((layer, at) => [layer, at]));
const cellOf = (t) => rowOf.get(t.step) * layers.length + columnOf.get(t.column);
const cells = grouped(tensors, cellOf), byStep = grouped(tensors, (t) => t.step);
const colour = (t) => FAILING[t.mark] ?? shade(t.error);
const cellWidth = Math.max(9, Math.min(34, Math.floor((byId("heat").clientWidth - LEFT - 20) / layers.length)));
const cellHeight = steps.length > 40 ? 9 : 18;
let chosen, cursor;

// Of failures, the first: the later ones follow from it.
function worst(group) {
  return group.reduce((best, t) => {
    const graver = ORDER.indexOf(t.mark) - ORDER.indexOf(best.mark);
    return graver > 0 || (graver === 0 && !FAILING[t.mark] && t.error > best.error) ? t : best;
  });
}

function place(t) {
  return [t.step !== null && `step ${t.step}`, t.layer !== null && `layer ${t.layer}`].filter(Boolean).join(", ");
}

const fullName = (t) => [place(t), t.name].filter(Boolean).join(", ");
const corner = (t) => ({ x: LEFT + columnOf.get(t.column) * cellWidth, y: TOP + rowOf.get(t.step) * cellHeight });

function drawHeat() {
  const size = { width: LEFT + layers.length * cellWidth + 16, height: TOP + steps.length * cellHeight + 2 };
  const svg = add(byId("heat"), "svg", size);
  add(svg, "text", { x: 0, y: 12 }, "layer");
  label(svg, layers.map((layer) => layer ?? "other"), cellWidth, labelWidth, (x) => ({ x: LEFT + x, y: 12, "text-anchor": "middle" }));
  label(svg, steps.map((step) => (step === null ? "no step" : `step ${step}`)), cellHeight, 14, (y) => ({ x: 0, y: TOP + y + 4 }));
  for (const [cell, group] of cells) {
    const t = worst(group), { x, y } = corner(t);
    add(svg, "rect", { x, y, width: cellWidth - 1, height: cellHeight - 1, fill: colour(t), class: "pick", "data-cell": cell });
    if (FAILING[t.mark] && cellHeight > 12) {
      add(svg, "text", { x: x + (cellWidth - 1) / 2, y: y + 13, class: "mark", "text-anchor": "middle" }, t.mark);
    }
  }
  cursor = add(svg, "rect", { width: cellWidth, height: cellHeight, class: "cursor" });
  const under = ({ target }) => target.dataset.cell && worst(cells.get(Number(target.dataset.cell)));
  svg.addEventListener("click", (event) => under(event) && choose(under(event)));
  svg.addEventListener("mouseover", (event) => {
    const t = under(event);
    if (t && !event.target.firstChild) add(event.target, "title", {}, `${fullName(t)}: ${data.marks[t.mark]} ${percent(t.error)}`);
  });
  for (const error of [0, 0.001, 0.01, 0.1, 1]) swatch(byId("heat-legend"), shade(error), error ? percent(error) : "identical");
  for (const mark of SEVERITY.filter((mark) => FAILING[mark] && tensors.some((t) => t.mark === mark))) {
    swatch(byId("heat-legend"), FAILING[mark], data.marks[mark]);
  }
}

function drawGrowth(step) {
  const points = [...grouped(byStep.get(step).filter((t) => t.layer !== null && t.error !== null), (t) => t.column).values()]
    .map((group) => ({ t: worst(group), error: group.reduce((most, t) => Math.max(most, t.error), 0) }))
    .sort((a, b) => byLayer(a.t, b.t));
  byId("growth-title").textContent = `Growth of the error by layer${step === null ? "" : `, in step ${step}`}`;
  byId("growth").replaceChildren();
  const differing = points.filter(({ error }) => error).map(({ error }) => Math.log10(error));
  byId("growth").parentElement.hidden = !differing.length;
  if (!differing.length) return;
  const width = byId("growth").clientWidth, height = 140, pitch = (width - LEFT - 20) / layers.length;
  // The scale is logarithmic, so identical layers get a line of their own below it.
  const anyIdentical = differing.length < points.length, low = Math.floor(Math.min(...differing)) - anyIdentical;
  const powers = points.map(({ error }) => (error ? Math.log10(error) : low)), high = Math.max(low + 1, Math.ceil(Math.max(...powers)));
  const y = (power) => 8 + ((high - power) / (high - low)) * (height - 32), x = (t) => LEFT + (columnOf.get(t.column) + 0.5) * pitch;
  const svg = add(byId("growth"), "svg", { width, height });
  for (let power = low; power <= high; power += Math.ceil((high - low) / 5)) {
    add(svg, "line", { x1: LEFT, x2: width, y1: y(power), y2: y(power), class: "grid" });
    add(svg, "text", { x: 0, y: y(power) + 4 }, anyIdentical && power === low ? "identical" : percent(10 ** power));
  }
  label(svg, layers.map((layer) => layer ?? ""), pitch, labelWidth, (at) => ({ x: LEFT + at, y: height - 4, "text-anchor": "middle" }));
  add(svg, "polyline", { points: points.map(({ t }, at) => [x(t), y(powers[at])]).join(" "), fill: "none", stroke: "#1f5fa8" });
  points.forEach(({ t, error }, at) => {
    const dot = add(svg, "circle", { cx: x(t), cy: y(powers[at]), r: FAILING[t.mark] ? 5 : 3, fill: FAILING[t.mark] ?? "#1f5fa8", class: "pick" });
    add(dot, "title", {}, `layer ${t.column}: ${error ? percent(error) : "identical"}`);
    dot.addEventListener("click", () => choose(t));
  });
}

function drawTokens({ errors, tokens, token_span, head_span, heads }, t) {
  byId("tokens").hidden = false;
  byId("tokens-title").textContent = `By token and ${heads}: ${fullName(t)}`;
  const width = Math.max(1, Math.min(34, (byId("tokens-map").clientWidth - LEFT - 20) / errors[0].length));
  const height = Math.max(3, Math.min(12, Math.floor(200 / errors.length))), gap = Math.min(width, height) > 5 ? 1 : 0;
  const svg = add(byId("tokens-map"), "svg", { width: LEFT + errors[0].length * width + 16, height: TOP + errors.length * height + 4 });
  add(svg, "text", { x: 0, y: 12 }, "token");
  label(svg, errors[0].map((_, at) => at * token_span), width, 40, (x) => ({ x: LEFT + x, y: 12, "text-anchor": "middle" }));
  label(svg, errors.map((_, at) => `${heads.split(" ")[0]} ${at * head_span}`), height, 12, (y) => ({ x: 0, y: TOP + y + 4 }));
  const most = errors.flat().reduce((a, b) => Math.max(a, b), 0);
  const canvas = add(byId("tokens-map"), "canvas", { width: Math.ceil(errors[0].length * width), height: errors.length * height });
  byId("tokens-map").style.position = "relative";
  canvas.style.cssText = `position:absolute;left:${LEFT}px;top:${TOP}px`;
  const pen = canvas.getContext("2d");
  errors.forEach((row, head) => row.forEach((error, token) => {
    pen.fillStyle = error === null ? FAILING.N : `hsl(0 ${error ? 70 : 0}% ${96 - 56 * (error / (most || 1))}%)`;
    pen.fillRect(Math.floor(token * width), head * height, Math.ceil(width) - gap, height - gap);
  }));
  const note = `The darkest is ${percent(most)}${token_span > 1 ? `; a column is the worst of ${token_span} of the ${tokens} tokens` : ""}.`
    + (errors.flat().includes(null) ? " Purple is NaN or infinity on one side." : "");
  byId("tokens-note").textContent = note;
  canvas.addEventListener("mousemove", ({ offsetX, offsetY }) => {
    const token = Math.floor(offsetX / width), head = Math.floor(offsetY / height);
    canvas.title = `token ${token * token_span}, ${heads} ${head * head_span}: ${percent(errors[head]?.[token] ?? null) || "not finite"}`;
  });
}

function drawList() {
  const words = byId("search").value.toLowerCase();
  const found = words ? tensors.filter((t) => fullName(t).toLowerCase().includes(words)) : cells.get(cellOf(chosen));
  const start = Math.max(0, Math.min(found.indexOf(chosen) - LISTED / 2, found.length - LISTED));
  const part = found.length > LISTED ? ` (${LISTED} shown; search for others)` : "";
  byId("list-title").textContent = `${words ? "Found" : `In ${place(chosen) || "the dump"}`}: ${found.length}${part}`;
  byId("list").replaceChildren();
  for (const t of found.slice(start, start + LISTED)) {
    const row = add(byId("list"), "tr", { class: t === chosen ? "chosen" : "" });
    add(add(row, "td"), "button", {}, words ? fullName(t) : t.name).addEventListener("click", () => choose(t));
    swatch(add(row, "td"), colour(t), data.marks[t.mark]);
    for (const share of [t.error, t.limit]) add(row, "td", {}, percent(share));
  }
  const row = byId("list").querySelector(".chosen");
  if (row) reveal(byId("list-frame"), row);
}

// Scrolls the frame, and never the page, which opens on the verdict.
function reveal(frame, node) {
  const outer = frame.getBoundingClientRect(), inner = node.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.bottom) frame.scrollTop += inner.top - outer.top - outer.height / 2;
  if (inner.left < outer.left || inner.left > outer.right) frame.scrollLeft += inner.left - outer.left - outer.width / 2;
}

function choose(t) {
  if (t.step !== chosen?.step) drawGrowth(t.step);
  chosen = t;
  for (const [axis, at] of Object.entries(corner(t))) cursor.setAttribute(axis, at - 0.5);
  reveal(byId("heat"), cursor);
  byId("details-title").textContent = fullName(t);
  const state = data.marks[t.mark] + (t.error ? `: its worst row is off by ${percent(t.error)}` : "");
  byId("details-lines").replaceChildren();
  for (const line of [state, ...t.lines]) add(byId("details-lines"), "p", {}, line);
  drawList();
}

function move(event) {
  const by = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -layers.length, ArrowDown: layers.length }[event.key];
  const group = by && cells.get(cellOf(chosen) + by);
  if (!group) return;
  event.preventDefault();
  choose(worst(group));
}

if (tensors.length) {
  drawHeat();
  choose(tensors[data.first] ?? worst(tensors));
  if (data.map) drawTokens(data.map, tensors[data.first]);
  byId("search").addEventListener("input", drawList);
  byId("heat").addEventListener("keydown", move);
} else {
  document.querySelector(".columns").remove();
}

"use strict";
// Names reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const FAILING = { X: "#c62828", N: "#6a1b9a", "?": "#e69f00", "-": "#6b7280", "!": "#111827" };

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const node = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function percent(share) {
  return share === null ? "" : `${Number((100 * share).toPrecision(share >= 0.1 ? 3 : 2))}%`;
}

// From 0.1% to 100%, by logarithm.
function shade(error, hue = 212) {
  if (!error) return "#eef1f5";
  const depth = Math.min(1, Math.max(0, 1 + Math.log10(error) / 3));
  return `hsl(${hue} 62% ${92 - 62 * depth}%)`;
}

function swatch(parent, colour, text) {
  const item = add(parent, "span");
  add(item, "i", { style: `background:${colour}` });
  item.append(text);
}

// Labels some of a row of cells, so that they do not touch.
function label(svg, names, size, room, place) {
  const stride = Math.ceil(room / size);
  names.forEach((name, at) => at % stride || add(svg, "text", place((at + 0.5) * size), name));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

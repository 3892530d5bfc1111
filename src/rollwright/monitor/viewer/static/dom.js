"use strict";
// Building elements. A string only ever becomes a text node, so data cannot become markup.

/** h("div.card", {title: "…", onclick() {}}, ...children). The properties may be left out. */
function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** As `h`, for a drawing: svg("line.grid", {x1: 0, …}, ...children). */
function svg(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

/** As `fill`, but what looks the same is left alone, with the reader's selection, focus and folds. */
function refill(element, ...children) {
  const draft = fill(document.createElement("div"), children);
  if (draft.innerHTML === element.drawnAs) return;
  element.drawnAs = draft.innerHTML;
  element.replaceChildren(...draft.childNodes);
}

/** Text in which `backticks` mark code. */
function withCode(text) {
  return text.split("`").map((part, place) => (place % 2 ? h("code", part) : part));
}

function dot(variable) {
  return h("i.dot", { style: `--colour: var(--${variable})` });
}

function select(label, options, onchange) {
  return h("select", { ariaLabel: label, onchange }, options.map(([value, text]) => h("option", { value }, text)));
}

function sum(values) {
  return values.reduce((total, value) => total + (value ?? 0), 0);
}

function mean(values) {
  return values.length ? sum(values) / values.length : null;
}

function median(values) {
  const sorted = values.filter(Number.isFinite).sort((a, b) => a - b);
  return mean(sorted.slice((sorted.length - 1) >> 1, (sorted.length >> 1) + 1));
}

/** `lines` are pairs of a name and a value. */
function showTip(event, title, lines) {
  const tip = document.getElementById("tip");
  fill(tip, h("b", title), lines.map(([name, value]) => h("div", h("span.muted", name), h("span", value))));
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const place = (at, size, room) => `${Math.max(at + size + 24 > room ? at - size - 14 : at + 14, 0)}px`;
  tip.style.left = place(event.clientX, width, innerWidth);
  tip.style.top = place(event.clientY, height, innerHeight);
}

function hideTip() {
  document.getElementById("tip").hidden = true;
}

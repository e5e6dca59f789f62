// Builds elements. Strings always become text nodes, so nothing is ever read as markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);

export const count = (number) => Math.round(number).toLocaleString("en");

export const percent = (share) => `${Math.round(100 * share)}%`;

// Three significant digits, so that rounding adds little to a percentile's error.
const figure = (number) => (number < 100 ? Number(number.toPrecision(3)) : Math.round(number));

export const duration = (seconds) =>
  seconds < 0.9995 ? `${figure(1000 * seconds)} ms` : `${figure(seconds)} s`;

// Creates DOM elements, and patches the document to match them.
// Children are appended as nodes or text and are never parsed as HTML, so labels and ids cannot inject markup.

/** Flattens `children`. A falsy child other than 0 becomes empty text, so its siblings keep their indices. */
const flattenChildren = (children) => children.flat(Infinity).map((child) => (child || child === 0 ? child : ""));

/** An attribute whose value is a function is an event handler: `click` sets `onclick`. A null value is omitted. */
function populateElement(element, attributes, children) {
  element.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[`on${name}`] = element.handlers[`on${name}`] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...flattenChildren(children));
  return element;
}

const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs between `current` and `target`, which keeps the selection, focus and scroll position. */
function patchNode(current, target) {
  if (current.nodeName !== target.nodeName) return current.replaceWith(target);
  if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== target.data) current.data = target.data;
    return;
  }
  for (const { name } of [...current.attributes]) if (!target.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of target.attributes)
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  for (const name of Object.keys(current.handlers)) current[name] = null;
  Object.assign(current, target.handlers, { handlers: target.handlers });
  if (!current.ondraw) patchChildren(current, [...target.childNodes]);
  const selectedOption = current.tagName === "SELECT" && current.querySelector("[selected]");
  if (selectedOption && !selectedOption.selected) selectedOption.selected = true;
}

function patchChildren(parent, targetNodes) {
  const currentNodes = [...parent.childNodes];
  targetNodes.forEach((node, index) =>
    index < currentNodes.length ? patchNode(currentNodes[index], node) : parent.append(node),
  );
  for (const node of currentNodes.slice(targetNodes.length)) node.remove();
}

const setChildren = (parent, ...children) => patchChildren(parent, [...createHtml("div", {}, children).childNodes]);
const setChildrenById = (id, ...children) => setChildren(document.getElementById(id), children);

/** A plot depends on its container's width, so the container's `draw` handler draws it after the layout is known. */
const drawAllPlots = () => document.querySelectorAll(".plot").forEach((container) => container.ondraw(container));

// A `colorClass` is a CSS class that sets the variable --accent.
const createMutedText = (...children) => createHtml("span", { class: "muted" }, children);
const createColoredText = (colorClass, ...children) => createHtml("span", { class: `colored ${colorClass}` }, children);
const createStatusDot = (colorClass) => createHtml("span", { class: `status-dot ${colorClass}` });
const createToolbar = (title, ...children) =>
  createHtml("div", { class: "toolbar" }, createHtml("h2", {}, title), children);
const createLegendEntry = (className, ...text) => createHtml("span", {}, createHtml("i", { class: className }), text);

/** @param {...[string, number]} parts - The color class of each part of a stacked bar, and its share of the width. */
function createMeter(...parts) {
  let offset = 0;
  const rectangles = parts.map(([colorClass, share]) => {
    const x = `${100 * offset}%`;
    offset += share;
    return createSvg("rect", { class: colorClass, x, width: `${100 * share}%`, height: "100%" });
  });
  return createSvg("svg", { class: "meter", "aria-hidden": true }, rectangles);
}

/**
 * On a narrow screen, each cell shows its column's title.
 * @param {(string | {title: string, header?: Node, class?: string, sort?: string})[]} columns - A string is a title.
 *   `header` replaces the title in the header cell, and `sort` is that cell's aria-sort.
 * @param {Array[]} rows - The content of each cell.
 */
function createTable(columns, rows) {
  const specs = columns.map((column) => (typeof column === "string" ? { title: column } : column));
  const headerCells = specs.map((spec) =>
    createHtml("th", { class: spec.class, "aria-sort": spec.sort }, spec.header ?? spec.title),
  );
  const createCell = (content, index) =>
    createHtml("td", { class: specs[index].class, "data-title": specs[index].title }, content);
  const bodyRows = rows.map((row) => createHtml("tr", {}, row.map(createCell)));
  return createHtml(
    "table",
    {},
    createHtml("thead", {}, createHtml("tr", {}, headerCells)),
    createHtml("tbody", {}, bodyRows),
  );
}

const createWideTable = (columns, rows) => createHtml("div", { class: "wide-table" }, createTable(columns, rows));

/** Creates a toggle button for each string in `options`. A click calls `onSelect` with that string. */
function createButtonGroup(title, options, selectedOption, onSelect) {
  const buttons = options.map((option) =>
    createHtml(
      "button",
      { "aria-pressed": option === selectedOption, click: () => onSelect(option) },
      capitalize(option),
    ),
  );
  return createHtml("div", { class: "button-group", role: "group", "aria-label": title }, buttons);
}

/** @param {[string, string][]} options - The value and the text of each option. */
function createSelect(title, options, selectedValue, onSelect) {
  return createHtml(
    "label",
    { class: "select-field" },
    createMutedText(title),
    createHtml(
      "select",
      { "aria-label": title, change: (event) => onSelect(event.target.value) },
      options.map(([value, text]) =>
        createHtml("option", { value, selected: value === selectedValue ? "" : null }, text),
      ),
    ),
  );
}

// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

const LIVE_PROPERTIES = ["onclick", "onchange", "checked"];

/** `tags.p({ class: "quiet" }, "Some ", text)`. Children may be nested in arrays; null and false are left out. */
export const tags = new Proxy({}, { get: (_, name) => element.bind(null, name) });

function element(name, attributes, ...children) {
  const node = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (isGiven(value)) setAttribute(node, key, value === true ? "" : value);
  }
  node.append(...nodesOf(children));
  return node;
}

/** Replaces an element's children with new ones. */
export function fill(parent, ...children) {
  parent.replaceChildren(...nodesOf(children));
}

/** Makes an element's children like these, in place, so that focus, selection and scrolling outlast a refresh. */
export function patch(parent, ...children) {
  const wanted = nodesOf(children);
  for (const [index, node] of wanted.entries()) {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(node);
    else if (shown.nodeName === node.nodeName) update(shown, node);
    else shown.replaceWith(node);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(shown, node) {
  if (node instanceof Text) {
    if (shown.data !== node.data) shown.data = node.data;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (shown.getAttribute(name) !== value) setAttribute(shown, name, value);
  }
  for (const name of LIVE_PROPERTIES) {
    if (name in node) shown[name] = node[name];
  }
  patch(shown, ...node.childNodes);
}

function setAttribute(node, name, value) {
  // The Content-Security-Policy allows a style only by this way.
  if (name === "style") node.style.cssText = value;
  else node.setAttribute(name, value);
}

function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter(isGiven)
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

function isGiven(value) {
  return value !== null && value !== undefined && value !== false;
}

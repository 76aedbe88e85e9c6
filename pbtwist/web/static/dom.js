// A view describes its elements with `h`, and `render` makes the document agree with the description.
//
// Only what differs is touched, so a refresh keeps the focus, a half-typed value and an unfolded <details>.
// Senders' text enters the page only as text nodes and attributes, never as markup.

const SVG = "http://www.w3.org/2000/svg";
const TYPED = ["value", "checked"]; // The user changes these too.
const described = new WeakMap();

// An attribute that is false or undefined is left out, and so is such a child. `onclick` and its like take functions.
// A `key` ties an element to its data, so that it moves with them. `onmount` is called once, with the new element.
export function h(tag, attributes = {}, ...children) {
  return { tag, attributes, children };
}

// With `reset`, inputs go back to the values that the description gives them.
export function render(parent, children, reset) {
  const focused = document.activeElement;
  patchChildren(parent, children, reset);
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const isAbsent = (value) => value === undefined || value === null || value === false;

// A child without a key is known by its place, in which absent children count too. So when one
// of those appears, its neighbours stay what they were.
function identified(children, path = "") {
  return children.flatMap((child, place) => {
    if (Array.isArray(child)) return identified(child, `${path}${place}.`);
    if (isAbsent(child)) return [];
    const wanted = child.tag ? child : { text: String(child) };
    const key = wanted.attributes?.key;
    return [{ ...wanted, id: `${wanted.tag} ${path}${key === undefined ? place : `=${key}`}` }];
  });
}

function patchChildren(parent, children, reset) {
  const wanted = identified(children);
  const ids = new Set(wanted.map(({ id }) => id));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const id = described.get(node)?.id;
    if (ids.has(id) && !kept.has(id)) kept.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    const old = kept.get(child.id);
    kept.delete(child.id);
    const node = old ?? create(child, parent);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    patch(node, child, reset);
    if (!old) child.attributes?.onmount?.(node);
  }
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function patch(node, wanted, reset) {
  const before = described.get(node)?.attributes ?? {};
  described.set(node, { id: wanted.id, attributes: wanted.attributes });
  if (!wanted.tag) {
    if (node.data !== wanted.text) node.data = wanted.text;
    return;
  }
  patchChildren(node, wanted.children, reset); // A <select> needs its options before its value.
  for (const name of Object.keys({ ...before, ...wanted.attributes })) {
    const value = wanted.attributes[name];
    if (TYPED.includes(name)) {
      if ((reset || value !== before[name]) && node[name] !== value) node[name] = value ?? "";
    } else if (value === before[name] || name === "key" || name === "onmount") continue;
    else if (name.startsWith("on")) node[name] = value || null;
    else if (isAbsent(value)) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
}

// For the little that is in neither the URL nor an answer, such as the text in the search box.
export const redraw = () => dispatchEvent(new Event("redraw"));

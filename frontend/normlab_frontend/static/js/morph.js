// Changes a live element into a freshly rendered one, touching only what differs.
// What the reader did to the rest survives: focus, selected text, ticked boxes, scrolling, a zoom.

export function morph(element, wanted) {
  if (element.matches("dialog[open]")) return;
  copyAttributes(element, wanted);
  if (!ownsItsContent(element)) morphChildren(element, wanted);
}

function ownsItsContent(element) {
  return element.localName.includes("-") || element.hasAttribute("data-keep");
}

function copyAttributes(element, wanted) {
  const names = new Set([...element.getAttributeNames(), ...wanted.getAttributeNames()]);
  if (element.localName === "details") names.delete("open");
  for (const name of names) {
    const value = wanted.getAttribute(name);
    if (value === null) element.removeAttribute(name);
    else if (value !== element.getAttribute(name)) element.setAttribute(name, value);
  }
}

// Children pair up by id where they have one, and otherwise by position.
function morphChildren(parent, wantedParent) {
  const wantedIds = new Set([...wantedParent.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...parent.children].filter((each) => each.id)) {
    if (wantedIds.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }

  let next = parent.firstChild;
  for (const wanted of [...wantedParent.childNodes]) {
    const match = wanted.id ? byId.get(wanted.id) : next && !next.id && next;
    if (match?.nodeName !== wanted.nodeName) {
      parent.insertBefore(wanted, next);
      continue;
    }
    while (next !== match && !next.id) next = remove(next);
    if (next === match) next = match.nextSibling;
    else move(match, next);

    if (match.nodeType === Node.ELEMENT_NODE) morph(match, wanted);
    else if (match.data !== wanted.data) match.data = wanted.data;
  }
  while (next) next = remove(next);
}

function remove(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}

function move(element, before) {
  const focused = document.activeElement;
  before.before(element);
  if (element.contains(focused)) focused.focus({ preventScroll: true });
}

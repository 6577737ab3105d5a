// Brings the page in line with a new rendering, and touches only what differs. So the selection, the focus, the scroll
// positions and whatever is hovered all stay.

// Siblings are matched by their `key`, or else in order among those of one tag and first class.
const identity = (node) => `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;

function updateChildren(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const pairs = wanted.map((fresh) => [spare.get(identity(fresh))?.shift(), fresh]);
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [old, fresh] of pairs) {
    if (old) updateNode(old, fresh);
    if (old === place) place = place.nextSibling;
    else if (old && parent.moveBefore) parent.moveBefore(old, place);
    else parent.insertBefore(old ?? fresh, place);
  }
}

function updateNode(old, fresh) {
  if (old instanceof Text) return updateText(old, fresh.data);
  if (old instanceof Chart) return old.show(fresh.spec);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // the reader opens and closes
    if (name === "style") old.style.cssText = fresh.style.cssText; // the page's policy forbids the attribute
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, [...fresh.childNodes]);
}

// Word by word, from the end, so that a selection survives a number that changes within it.
function updateText(node, text) {
  if (node.data === text) return;
  const [before, after] = [node.data, text].map((own) => own.split(/([\d.,]*\d)/));
  if (before.length !== after.length) return void (node.data = text);
  let end = node.length;
  for (let at = before.length - 1; at >= 0; at--) {
    end -= before[at].length;
    if (before[at] !== after[at]) node.replaceData(end, before[at].length, after[at]);
  }
}

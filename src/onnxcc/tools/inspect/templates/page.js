"use strict";
const byId = (id) => document.getElementById(id);
const { boxes, lines } = JSON.parse(byId("details").textContent);
const [view, drawing, panel, search] = ["view", "drawing", "selected", "search"].map(byId);
const shapes = [...drawing.querySelectorAll(".box")];
const paths = [...drawing.querySelectorAll("path")];
const named = [...document.querySelectorAll("[data-name]")];
const texts = boxes.map((box) => [box.title, box.name, ...box.tensors, ...box.inner].join("\n").toLowerCase());
const goesBy = (box, name) => box.name === name || box.tensors.includes(name);
let matches = [], match = 0, scale = 1, dragged = 0;

function link(arrow, position) {
  const button = document.createElement("button");
  button.textContent = `${arrow} ${boxes[position].name}`;
  button.onclick = () => goTo(position);
  return button;
}

function select(position) {
  const box = boxes[position];
  document.querySelectorAll(".current").forEach((item) => item.classList.remove("current"));
  const related = named.filter((item) => goesBy(box, item.dataset.name));
  for (const item of [shapes[position], paths[position], ...related]) item.classList.add("current");
  const readers = [...boxes.keys()].filter((other) => boxes[other].sources.includes(position));
  const [heading, links, why] = panel.children;
  const status = ["unsupported", "fails", "dead"].includes(box.kind) ? ` (${box.kind})` : "";
  heading.textContent = `${box.title} ${box.name}${status}`;
  links.replaceChildren(...box.sources.map((k) => link("↑", k)), ...readers.map((k) => link("↓", k)));
  const inner = box.inner.length ? [`Its subgraphs hold ${box.inner.join(", ")}`] : [];
  why.textContent = [...box.why.map((line) => lines[line]), ...inner].join("\n");
  panel.hidden = false;
}

function goTo(position) {
  select(position);
  shapes[position].scrollIntoView({ block: "center", inline: "center" });
}

function showMatch(step) {
  match = matches.length ? (match + step + matches.length) % matches.length : 0;
  byId("count").value = matches.length ? `${match + 1} of ${matches.length}` : search.value && "no match";
  if (matches.length) goTo(matches[match]);
}

search.oninput = () => {
  const query = search.value.toLowerCase();
  const found = texts.map((text) => query !== "" && text.includes(query));
  shapes.forEach((shape, position) => shape.classList.toggle("match", found[position]));
  matches = [...found.keys()].filter((position) => found[position]);
  showMatch(-match);
};
search.onkeydown = (event) => event.key === "Enter" ? showMatch(event.shiftKey ? -1 : 1) : undefined;
byId("finder").onsubmit = () => false;

// The point under (x, y), in the window's coordinates, stays where it is.
function zoom(factor, x = view.offsetLeft + view.clientWidth / 2, y = view.offsetTop + view.clientHeight / 2) {
  const before = drawing.getBoundingClientRect(), { width, height } = drawing.viewBox.baseVal;
  scale = Math.min(Math.max(scale * factor, 0.02), 3);
  Object.assign(drawing.style, { width: `${width * scale}px`, height: `${height * scale}px` });
  const after = drawing.getBoundingClientRect(), ratio = after.width / before.width;
  view.scrollBy(after.x + (x - before.x) * ratio - x, after.y + (y - before.y) * ratio - y);
}

byId("in").onclick = () => zoom(1.4);
byId("out").onclick = () => zoom(1 / 1.4);
view.onwheel = (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), event.clientX, event.clientY);
};
view.onpointerdown = () => { dragged = 0; };
drawing.onpointermove = (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  view.scrollBy(-event.movementX, -event.movementY);
};
shapes.forEach((shape, position) => { shape.onclick = () => dragged < 5 && select(position); });
for (const item of named) {
  item.onclick = () => {
    const position = boxes.findIndex((box) => goesBy(box, item.dataset.name));
    if (position >= 0) goTo(position);
  };
}
if (shapes.length) view.scrollLeft = shapes[0].transform.baseVal[0].matrix.e - view.clientWidth / 3;

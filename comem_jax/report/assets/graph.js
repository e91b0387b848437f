// The concept graph: a canvas to pan and click, and a panel to search and read.
// Users' words reach the page only as text nodes and as canvas text.
"use strict";

const data = JSON.parse(document.getElementById("graph").textContent);
const concepts = data.concepts.map(([name, kind, x, y, task, showings, degree, neighbours]) => ({
  name, kind, x, y, degree, neighbours, showings,
  colour: data.tasks[task].colour,
  images: showings.reduce((sum, [, images]) => sum + images, 0),
}));
const byImages = [...concepts].sort((a, b) => b.images - a.images);
const canvas = document.querySelector("canvas");
const search = document.getElementById("search");
const panel = document.getElementById("panel");
const MOST_LISTED = 60, MOST_LABELS = 160, MARGIN = 44;
const view = { x: 0.5, y: 0.5, zoom: 1 };
let chosen = null, lit = null; // `lit` is the set that stands out; null for all

// The panel

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function row(left, right) {
  return Object.assign(element("div", element("span", ...left), element("span", right)), { className: "row" });
}

function dot(colour) {
  const made = element("i");
  made.style.background = colour;
  return made;
}

function link(concept) {
  return Object.assign(element("button", concept.name), { onclick: () => choose(concept, true) });
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function list() {
  const query = search.value.trim().toLowerCase();
  const found = byImages.filter((concept) => concept.name.toLowerCase().includes(query));
  found.sort((a, b) => (b.name.toLowerCase() === query) - (a.name.toLowerCase() === query));
  const title = counted(found.length, "concept") + (found.length > MOST_LISTED ? `: the ${MOST_LISTED} commonest` : "");
  const rows = found.slice(0, MOST_LISTED).map((c) => row([dot(c.colour), link(c)], counted(c.images, "image")));
  show(null, query ? new Set(found) : null, [element("h4", title), ...rows]);
}

function choose(concept, centre) {
  const near = concept.neighbours.map(([index]) => concepts[index]);
  const neighbours = concept.neighbours.map(([, images, phrases], i) =>
    row([dot(near[i].colour), link(near[i]), element("small", phrases.join("; "))], counted(images, "image")));
  const tasks = concept.showings.map(([task, images, anchors]) =>
    row([dot(data.tasks[task].colour), data.tasks[task].name], `${counted(images, "image")}, ${counted(anchors.length, "anchor")}`));
  const anchors = concept.showings.flatMap(([task, , rows]) => rows.map((index) => [data.tasks[task], index]));
  const anchorRows = anchors.slice(0, MOST_LISTED).map(([task, index]) => {
    const [images, serves] = task.anchors[index];
    return row([dot(task.colour), serves.map((other) => concepts[other].name).join(", ")], `mean of ${images}`);
  });
  if (centre && (view.zoom > 1 || concepts.length > 400)) {
    Object.assign(view, { x: concept.x, y: concept.y, zoom: Math.max(view.zoom, 2) });
  }
  show(concept, new Set([concept, ...near]), [
    Object.assign(element("button", "← back to the list"), { onclick: list }),
    element("h3", concept.name),
    element("small", `${concept.kind}, in ${counted(concept.images, "image")}`),
    element("h4", "Tasks"), ...tasks,
    element("h4", counted(concept.degree, "neighbour") + (concept.degree > near.length ? `: the ${near.length} commonest` : "")),
    ...neighbours,
    element("h4", `${counted(anchors.length, "anchor")}, and what each shows`), ...anchorRows,
  ]);
}

function show(concept, standingOut, content) {
  [chosen, lit] = [concept, standingOut];
  panel.replaceChildren(...content);
  panel.scrollTop = 0;
  draw();
}

// The canvas

function span() {
  return [canvas.clientWidth, canvas.clientHeight].map((side) => (side - 2 * MARGIN) * view.zoom);
}

function place() {
  const [width, height] = span(), middle = [canvas.clientWidth / 2, canvas.clientHeight / 2];
  const largest = Math.min(13, Math.max(3, 0.22 * Math.sqrt((width * height) / concepts.length)));
  for (const concept of concepts) {
    concept.left = middle[0] + (concept.x - view.x) * width;
    concept.top = middle[1] + (concept.y - view.y) * height;
    concept.radius = largest * (0.35 + 0.65 * Math.sqrt(concept.images / byImages[0].images));
  }
}

function draw() {
  const [width, height, sharpness] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  Object.assign(canvas, { width: width * sharpness, height: height * sharpness });
  const pen = canvas.getContext("2d");
  pen.scale(sharpness, sharpness);
  place();
  const isSeen = (c) => c.left > 0 && c.left < width && c.top > 0 && c.top < height;
  const links = data.links.map((ends) => ends.map((index) => concepts[index]));
  drawLinks(pen, links.filter((ends) => ends.some(isSeen)), lit || concepts.length > 2000 ? "#eceef1" : "#d3d8df");
  if (chosen) drawLinks(pen, [...lit].map((other) => [chosen, other]), "#8e98a6");

  const seen = byImages.filter(isSeen), standingOut = seen.filter((c) => !lit || lit.has(c));
  pen.globalAlpha = 0.18;
  if (lit) seen.forEach((concept) => drawConcept(pen, concept));
  pen.globalAlpha = 1;
  standingOut.forEach((concept) => drawConcept(pen, concept));
  drawLabels(pen, chosen && isSeen(chosen) ? [chosen, ...standingOut] : standingOut, width);
}

function drawLinks(pen, links, colour) {
  pen.strokeStyle = colour;
  for (const [from, to] of links) { // one long path would be far slower to stroke
    pen.beginPath();
    pen.moveTo(from.left, from.top);
    pen.lineTo(to.left, to.top);
    pen.stroke();
  }
}

function drawConcept(pen, { left, top, radius, colour, kind }) {
  pen.fillStyle = colour;
  pen.beginPath();
  if (kind === "entity") pen.arc(left, top, radius, 0, 2 * Math.PI);
  else pen.rect(left - 0.88 * radius, top - 0.88 * radius, 1.76 * radius, 1.76 * radius);
  pen.fill();
}

// The commonest first, and none over another.
function drawLabels(pen, candidates, width) {
  const taken = [];
  Object.assign(pen, { textAlign: "center", fillStyle: "#1d2430", strokeStyle: "white", lineWidth: 3, lineJoin: "round" });
  for (const concept of candidates.slice(0, MOST_LABELS)) {
    pen.font = `${concept === chosen ? "bold 14" : "12"}px system-ui, sans-serif`;
    const text = concept.name.length > 24 ? concept.name.slice(0, 23) + "…" : concept.name;
    const half = pen.measureText(text).width / 2 + 2;
    const x = Math.min(Math.max(concept.left, half), width - half), y = concept.top - concept.radius - 4;
    if (taken.some((box) => Math.abs(box.x - x) < box.half + half && Math.abs(box.y - y) < 14)) continue;
    taken.push({ x, y, half });
    pen.strokeText(text, x, y);
    pen.fillText(text, x, y);
  }
}

function conceptAt({ offsetX, offsetY }) {
  const gap = (c) => Math.hypot(c.left - offsetX, c.top - offsetY) - c.radius;
  const nearest = concepts.reduce((best, concept) => (gap(concept) < gap(best) ? concept : best));
  return gap(nearest) < 8 ? nearest : null;
}

// `left` and `top`, from the canvas's middle, stay over the same point.
function zoomBy(factor, left = 0, top = 0) {
  const [width, height] = span(), zoom = Math.min(Math.max(view.zoom * factor, 1), 80);
  const drift = 1 - view.zoom / zoom;
  const centre = zoom > 1 ? { x: view.x + (drift * left) / width, y: view.y + (drift * top) / height } : { x: 0.5, y: 0.5 };
  Object.assign(view, centre, { zoom });
  draw();
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { ...view, left: event.clientX, top: event.clientY, moved: false };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (!drag) {
    const concept = conceptAt(event);
    [canvas.style.cursor, canvas.title] = concept ? ["pointer", concept.name] : ["", ""];
    return;
  }
  const [right, down] = [event.clientX - drag.left, event.clientY - drag.top], [width, height] = span();
  drag.moved ||= Math.hypot(right, down) > 4;
  if (drag.moved) {
    Object.assign(view, { x: drag.x - right / width, y: drag.y - down / height });
    draw();
  }
};
canvas.onpointerup = (event) => {
  if (drag && !drag.moved) {
    const concept = conceptAt(event);
    if (concept) choose(concept, false);
    else list();
  }
  drag = null;
};
canvas.onpointercancel = () => (drag = null);
canvas.ondblclick = (event) => zoomBy(2, event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2);
canvas.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / 200), event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2);
}, { passive: false });
for (const button of document.querySelectorAll("#zoom button")) button.onclick = () => zoomBy(Number(button.dataset.zoom));
search.oninput = list;
search.onkeydown = (event) => event.key === "Enter" && !chosen ? panel.querySelector(".row button")?.click() : undefined;
new ResizeObserver(draw).observe(canvas);
list();

// The failure browser. DATA comes from data.js, which browser.py writes. Names reach the page only as text nodes.
"use strict";

const PAGE_SIZE = 48;
const THRESHOLD_STEP = 0.05;
const ZOOM_STEP = 1.5;
const MOST_LISTED_ERRORS = 200;
const MOST_NAMED_SHAPES = 12; // in a fuller image, only the errors are named
const MARKS_KEY = `detfit-marks-${DATA.id}`;

const $ = (id) => document.getElementById(id);
const TITLES = Object.fromEntries([...document.querySelectorAll("[data-title]")].map((e) => [e.dataset.title, e.textContent]));

const images = DATA.images.map((image) => ({
  ...image,
  truth: image.truth.map(([label, box, crowd], place) => ({ label, box, crowd, place, seenAt: -Infinity })),
  found: image.found.map(([label, box, score, kind, object, hit, doubt], number) => (
    { label, box, score, kind, object, hit, doubt, place: image.truth.length + number }
  )),
}));
for (const image of images) {
  for (const detection of image.found) {
    detection.object = image.truth[detection.object];
    if (detection.object) detection.object.seenAt = Math.max(detection.object.seenAt, detection.score);
  }
}

const state = { threshold: DATA.threshold, label: null, kind: "any", page: 0, shown: [], marked: storedMarks() };
const viewer = { image: null, place: 0, chosen: null, box: null };
const masks = new Map();

// Filtering

function isOfClass(item) {
  return state.label === null || item.label === state.label || item.object?.label === state.label;
}

/** Calls back with each error of the chosen class at the threshold. An object is missed if nothing was meant for it. */
function eachError(image, call) {
  for (const object of image.truth) {
    if (!object.crowd && object.seenAt < state.threshold && isOfClass(object)) call("missed", object);
  }
  for (const detection of image.found) {
    if (detection.score < state.threshold) break;
    if (!isOfClass(detection)) continue;
    if (detection.kind !== "right") call(detection.kind, detection);
    if (detection.doubt) call("label", detection);
  }
}

/** One entry for each object or detection. A doubt about the labels goes before the detection's own kind. */
function errorsOf(image, kind) {
  const errors = new Map();
  eachError(image, (own, item) => {
    if (own === kind || !(kind in TITLES)) errors.set(item, own);
  });
  return errors;
}

function isShown(image) {
  if (state.kind === "marked") return state.marked.has(image.id);
  if (state.kind === "all") return state.label === null || image.truth.some(isOfClass) || image.counts.any > 0;
  return image.counts[state.kind] > 0;
}

function noErrors() {
  return Object.fromEntries(["any", ...Object.keys(TITLES)].map((kind) => [kind, 0]));
}

function precisionAndRecall(named) {
  let hits = 0, detections = 0, objects = 0;
  const counts = (item) => state.label === null || item.label === state.label;
  for (const image of named) {
    for (const object of image.truth) if (!object.crowd && counts(object)) objects += 1;
    for (const detection of image.found) {
      if (detection.score < state.threshold) break;
      if (!counts(detection)) continue;
      detections += 1;
      hits += detection.hit;
    }
  }
  const share = (total) => (total ? (hits / total).toFixed(3) : "–");
  return `precision ${share(detections)}, recall ${share(objects)}`;
}

function filter() {
  const part = $("search").value.trim().toLowerCase();
  const named = images.filter((image) => image.name.toLowerCase().includes(part));
  const none = noErrors(), totals = { ...none };
  for (const image of named) {
    image.counts = { ...none };
    eachError(image, (kind) => {
      image.counts[kind] += 1;
      if (kind !== "label") image.counts.any += 1; // such a detection has counted as false or of a wrong class
    });
    for (const kind in totals) totals[kind] += image.counts[kind];
  }
  const order = state.kind in TITLES ? state.kind : "any";
  state.shown = named.filter(isShown).sort((a, b) => b.counts[order] - a.counts[order] || a.id - b.id);
  state.page = 0;
  for (const kind in totals) document.querySelector(`[data-count=${kind}]`).textContent = totals[kind];
  $("summary").textContent = `${state.shown.length} of ${images.length} images; ${precisionAndRecall(named)}`;
  $("threshold-value").textContent = state.threshold.toFixed(3);
  $("export-shown").disabled = !state.shown.length;
  drawCards();
  if (viewer.image) drawViewer();
}

function setThreshold(value) {
  state.threshold = Math.min(Number($("threshold").max), Math.max(DATA.least, value));
  $("threshold").value = state.threshold;
  filter();
}

// Drawing

function html(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function picture({ id, size: [width, height], picture }) {
  if (!picture) return svg("rect", { class: "canvas", width, height });
  return svg("image", { href: `images/${id}.jpg`, width, height, preserveAspectRatio: "none" });
}

function shape(item, kind) {
  const [x, y, width, height] = item.box;
  const rectangles = ["halo", ""].map((name) => svg("rect", { class: name, x, y, width, height }));
  return svg("g", { class: item.kind ? kind : `object ${kind}` }, ...rectangles);
}

function drawCards() {
  const first = state.page * PAGE_SIZE, pages = Math.ceil(state.shown.length / PAGE_SIZE);
  const focused = document.activeElement.image;
  $("cards").replaceChildren(...state.shown.slice(first, first + PAGE_SIZE).map(card));
  if (focused) (cardOf(focused) ?? $("cards").firstChild)?.focus();
  $("pager").hidden = pages < 2;
  $("page").textContent = `Page ${state.page + 1} of ${pages}`;
  $("page-back").disabled = state.page === 0;
  $("page-on").disabled = state.page + 1 >= pages;
  document.querySelector("[data-count=marked]").textContent = state.marked.size;
  $("export-marked").disabled = !state.marked.size;
}

function card(image) {
  const shapes = [...errorsOf(image, state.kind)].map(([item, kind]) => shape(item, kind));
  const counts = Object.keys(TITLES).filter((kind) => image.counts[kind]).map((kind) => {
    const count = html("span", "", html("span", `dot ${kind}`), image.counts[kind]);
    return Object.assign(count, { title: TITLES[kind], ariaLabel: `${TITLES[kind]}: ${image.counts[kind]}` });
  });
  const element = html(
    "button",
    state.marked.has(image.id) ? "card marked" : "card",
    svg("svg", { viewBox: `0 0 ${image.size.join(" ")}` }, picture(image), ...shapes),
    html("bdi", "", image.name),
    html("div", "", ...(counts.length ? counts : ["No errors"])),
  );
  return Object.assign(element, { image, title: image.name, onclick: () => openViewer(image) });
}

function cardOf(image) {
  return [...$("cards").children].find((element) => element.image === image);
}

function focusCard(place) {
  const image = state.shown[Math.max(0, Math.min(state.shown.length - 1, place))];
  if (!image) return;
  if (!cardOf(image)) turnTo(Math.floor(state.shown.indexOf(image) / PAGE_SIZE));
  cardOf(image).focus();
}

function turnTo(page) {
  state.page = page;
  drawCards();
  scrollTo(0, 0);
}

// The viewer

function openViewer(image) {
  Object.assign(viewer, { image, place: state.shown.indexOf(image), chosen: null });
  if (image.masks && !masks.has(image.id)) {
    masks.set(image.id, []);
    document.head.append(Object.assign(document.createElement("script"), { src: `images/${image.id}.js` }));
  }
  if (!$("viewer").open) $("viewer").showModal();
  look([0, 0, ...image.size]);
  drawViewer();
}

/** The scripts in images/ call this. */
function addMasks(id, counts) {
  masks.set(id, counts);
  if (viewer.image?.id === id) drawViewer();
}

function stepViewer(by) {
  const place = state.shown.indexOf(viewer.image); // it has left the list if the threshold has moved
  const image = state.shown[place < 0 ? Math.min(viewer.place, state.shown.length - 1) : place + by];
  if (image) openViewer(image);
}

function drawViewer() {
  const { image } = viewer, errors = errorsOf(image, "any"), place = state.shown.indexOf(image);
  const truth = $("show-truth").checked ? image.truth : [];
  const found = $("show-found").checked ? image.found.filter((item) => item.score >= state.threshold) : [];
  const items = [...found.reverse(), ...truth].filter(isOfClass);
  const kindOf = (item) => errors.get(item) ?? item.kind ?? (item.crowd ? "crowd" : "truth");
  const atFault = new Set([...errors.keys()].flatMap((item) => (item.kind === "class" ? [item, item.object] : [item])));
  const named = items.filter((item) => $("show-names").checked && (items.length <= MOST_NAMED_SHAPES || atFault.has(item)));
  const captions = named.map((item) => caption(item, kindOf(item)));
  $("stage").replaceChildren(picture(image), ...items.map((item) => fullShape(item, kindOf(item))), ...captions);
  $("name").textContent = image.name;
  $("place").textContent = place < 0 ? "" : `${place + 1} of ${state.shown.length}`;
  $("mark").checked = state.marked.has(image.id);
  $("about").textContent = `${errors.size} error${errors.size === 1 ? "" : "s"} at a threshold of ${state.threshold.toFixed(3)}.`
    + (image.picture ? "" : " The image could not be read.");
  const focused = document.activeElement.item;
  $("errors").replaceChildren(...[...errors].slice(0, MOST_LISTED_ERRORS).map(([item, kind]) => errorLine(item, kind)));
  if (focused) ([...$("errors").children].find((line) => line.item === focused) ?? $("close")).focus();
}

function fullShape(item, kind) {
  const group = shape(item, kind), counts = masks.get(viewer.image.id)?.[item.place];
  group.classList.toggle("chosen", item === viewer.chosen);
  group.append(svg("title", {}, nameOf(item)));
  if (counts) {
    const { area, outline } = maskPaths(counts, viewer.image.size[1]);
    group.append(svg("path", { class: "area", d: area }), svg("path", { d: outline }));
  }
  return group;
}

/** A prediction's name goes above its box and the truth's below, so that neither hides the other. */
function caption(item, kind) {
  const [x, y, , height] = item.box, place = item.kind ? { y, dy: "-0.3em" } : { y: y + height, dy: "1.1em" };
  return svg("text", { class: kind, x, ...place }, nameOf(item));
}

function nameOf(item) {
  return item.kind ? `${DATA.classes[item.label]} ${item.score.toFixed(2)}` : DATA.classes[item.label];
}

function errorLine(item, kind) {
  const name = (own) => html("bdi", "", DATA.classes[own.label]);
  const line = html("button", "", html("span", `dot ${kind}`), `${TITLES[kind]}: `, name(item));
  if (item.kind) line.append(` ${item.score.toFixed(2)}`);
  if (item.kind === "class") line.append(", labelled ", name(item.object));
  return Object.assign(line, { item, onclick: () => choose(item) });
}

function choose(item) {
  const [x, y, width, height] = item.box, margin = Math.max(width, height, 16);
  viewer.chosen = item;
  look([x - margin, y - margin, width + 2 * margin, height + 2 * margin]);
  drawViewer();
}

function chooseNextError() {
  const items = [...errorsOf(viewer.image, state.kind).keys()];
  if (items.length) choose(items[(items.indexOf(viewer.chosen) + 1) % items.length]);
}

/** Shows this box of the image. --pixel is a screen pixel in the image's own, which keeps the text at one size. */
function look(box) {
  viewer.box = box;
  $("stage").setAttribute("viewBox", box.join(" "));
  $("stage").style.setProperty("--pixel", 1 / $("stage").getScreenCTM().a);
}

function zoom(factor, centre) {
  const [x, y, width, height] = viewer.box, fixed = centre ?? { x: x + width / 2, y: y + height / 2 };
  const side = Math.max(width, height) / factor;
  if (factor > 1 ? side < 8 : side > 2 * Math.max(...viewer.image.size)) return;
  look([fixed.x - (fixed.x - x) / factor, fixed.y - (fixed.y - y) / factor, width / factor, height / factor]);
}

/** By screen pixels. */
function pan(right, down) {
  const [x, y, width, height] = viewer.box, scale = $("stage").getScreenCTM().a;
  look([x + right / scale, y + down / scale, width, height]);
}

// Masks

/** COCO's string form: signed numbers in 5-bit digits, each from the fourth on relative to the one two before. */
function runLengths(counts) {
  const runs = [];
  for (let at = 0; at < counts.length; ) {
    let value = 0, weight = 1, digit;
    do {
      digit = counts.charCodeAt(at++) - 48;
      value += (digit & 0x1f) * weight;
      weight *= 32;
    } while (digit & 0x20);
    if (digit & 0x10) value -= weight;
    runs.push(runs.length > 2 ? value + runs[runs.length - 2] : value);
  }
  return runs;
}

/** SVG paths for a mask whose runs go down the columns. */
function maskPaths(counts, height) {
  const columns = new Map(); // by x, each y at which the mask begins or ends
  let start = 0, area = "", outline = "";
  runLengths(counts).forEach((length, number) => {
    const end = start + length;
    for (let x = Math.floor(start / height); number % 2 && x * height < end; x++) {
      const top = Math.max(start - x * height, 0), bottom = Math.min(end - x * height, height);
      columns.set(x, [...(columns.get(x) ?? []), top, bottom]);
      area += `M${x} ${top}h1V${bottom}h-1z`;
      outline += `M${x} ${top}h1M${x} ${bottom}h1`;
    }
    start = end;
  });
  // Between two columns, the outline runs where just one of them is in the mask.
  for (const x of new Set([...columns.keys()].flatMap((own) => [own, own + 1]))) {
    const edges = [...(columns.get(x - 1) ?? []), ...(columns.get(x) ?? [])].sort((a, b) => a - b);
    for (let at = 0; at < edges.length; at += 2) outline += `M${x} ${edges[at]}V${edges[at + 1]}`;
  }
  return { area, outline };
}

// The list to relabel

function storedMarks() {
  try {
    return new Set(JSON.parse(localStorage.getItem(MARKS_KEY)));
  } catch {
    return new Set(); // some browsers give a local file no storage
  }
}

function toggleMark(image) {
  if (!state.marked.delete(image.id)) state.marked.add(image.id);
  try {
    localStorage.setItem(MARKS_KEY, JSON.stringify([...state.marked]));
  } catch {
    // The marks then last until the page is closed.
  }
  drawCards();
  if (viewer.image) drawViewer();
}

function exportNames(chosen) {
  const href = URL.createObjectURL(new Blob(chosen.map((image) => `${image.name}\n`), { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: "relabel.txt" }).click();
}

// Controls

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const THRESHOLD_KEYS = {
  "[": () => setThreshold(state.threshold - THRESHOLD_STEP),
  "]": () => setThreshold(state.threshold + THRESHOLD_STEP),
};
const VIEWER_KEYS = {
  ArrowLeft: () => stepViewer(-1),
  ArrowRight: () => stepViewer(1),
  "+": () => zoom(ZOOM_STEP),
  "=": () => zoom(ZOOM_STEP),
  "-": () => zoom(1 / ZOOM_STEP),
  0: () => look([0, 0, ...viewer.image.size]),
  e: chooseNextError,
  t: () => $("show-truth").click(),
  p: () => $("show-found").click(),
  n: () => $("show-names").click(),
  m: () => toggleMark(viewer.image),
};

function actionFor({ key, shiftKey, target }) {
  const [right, down] = ARROWS[key] ?? [];
  if (viewer.image) return shiftKey && key in ARROWS ? () => pan(80 * right, 80 * down) : VIEWER_KEYS[key] ?? THRESHOLD_KEYS[key];
  if (target.matches("select, [type=search]")) return null;
  if (target.image && key === "m") return () => toggleMark(target.image);
  if (target.image && key in ARROWS) {
    const columns = getComputedStyle($("cards")).gridTemplateColumns.split(" ").length;
    return () => focusCard(state.shown.indexOf(target.image) + right + down * columns);
  }
  if (target === document.body && right) return () => focusCard(state.page * PAGE_SIZE);
  return THRESHOLD_KEYS[key];
}

document.onkeydown = (event) => {
  // Many keyboards need Alt or AltGr for a bracket.
  const isShortcut = event.metaKey || ((event.ctrlKey || event.altKey) && !(event.key in THRESHOLD_KEYS));
  const action = isShortcut ? null : actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
};

const pointers = new Map(); // two of them pinch
$("stage").onpointerdown = (event) => {
  $("stage").setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
};
$("stage").onpointerup = $("stage").onpointercancel = (event) => pointers.delete(event.pointerId);
$("stage").onpointermove = (event) => {
  const before = pointers.get(event.pointerId), other = [...pointers.values()].find((own) => own !== before);
  if (!before) return;
  pointers.set(event.pointerId, event);
  const distance = (own) => Math.hypot(own.x - other.x, own.y - other.y) || 1;
  if (other) zoom(distance(event) / distance(before), pointInImage(other));
  else pan(before.x - event.x, before.y - event.y);
};
$("stage").addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(2 ** (-event.deltaY / 300), pointInImage(event));
}, { passive: false });

function pointInImage({ x, y }) {
  return new DOMPoint(x, y).matrixTransform($("stage").getScreenCTM().inverse());
}

$("class").append(...DATA.classes.map((name, label) => new Option(name, label)));
$("class").onchange = $("kinds").onchange = $("search").oninput = readFilters;
$("threshold").min = DATA.least;
$("threshold").max = images.reduce((most, image) => Math.max(most, image.found[0]?.score ?? 0), 1);
$("threshold").value = state.threshold;
$("threshold").oninput = () => setThreshold($("threshold").valueAsNumber);
$("page-back").onclick = () => turnTo(state.page - 1);
$("page-on").onclick = () => turnTo(state.page + 1);
$("export-shown").onclick = () => exportNames(state.shown);
$("export-marked").onclick = () => exportNames(images.filter((image) => state.marked.has(image.id)).sort((a, b) => a.id - b.id));
$("show-truth").onchange = $("show-found").onchange = $("show-names").onchange = drawViewer;
$("mark").onchange = VIEWER_KEYS.m;
$("back").onclick = VIEWER_KEYS.ArrowLeft;
$("on").onclick = VIEWER_KEYS.ArrowRight;
$("zoom-in").onclick = VIEWER_KEYS["+"];
$("zoom-out").onclick = VIEWER_KEYS["-"];
$("zoom-fit").onclick = VIEWER_KEYS[0];
$("close").onclick = () => $("viewer").close();
$("viewer").onclose = () => {
  const place = state.shown.indexOf(viewer.image);
  viewer.image = null;
  focusCard(place < 0 ? viewer.place : place);
};
onresize = () => viewer.image && look(viewer.box);

function readFilters() {
  state.label = $("class").value ? Number($("class").value) : null;
  state.kind = document.querySelector("[name=kind]:checked").value;
  filter();
}

readFilters();

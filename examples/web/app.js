import { distorted, fitted, images, paint } from "./strokes.js";

const BATCH = 32, STEPS = 200;
const COLOURS = { A: "#3b6fe0", B: "#cf4f2e", C: "#17875c", D: "#9350d0" };
const $ = (id) => document.getElementById(id);

const symbols = Object.entries(COLOURS).map(addSymbol);
let net, drawing = [], losses = [], isTraining = false;

// ---- The network ----

async function startOver() {
  const { load } = await import("./build/symbols.mjs");
  net = await load();
  for (const symbol of symbols) {
    symbol.examples.clear();
    symbol.row.querySelector(".examples").replaceChildren();
  }
  losses = [];
  say("Add examples of at least two symbols.");
  setDrawing([]);
}

async function train() {
  isTraining = true;
  let spent = 0;
  for (let step = 1; step <= STEPS; step++) {
    const batch = drawBatch();
    const start = performance.now();
    const { loss } = net.step(batch);
    spent += performance.now() - start;
    losses.push(loss.data[0]);
    say(`Step ${losses.length} · loss ${loss.data[0].toFixed(3)} · ${(spent / step).toFixed(1)} ms a step`);
    show();
    await new Promise(requestAnimationFrame);
  }
  isTraining = false;
  show();
}

function drawBatch() {
  const pick = (items) => items[Math.floor(Math.random() * items.length)];
  const chosen = Array.from({ length: BATCH }, () => pick(taught()));
  const labels = BigInt64Array.from(chosen, (symbol) => BigInt(symbols.indexOf(symbol)));
  return {
    input: images(chosen.map((symbol) => distorted(pick([...symbol.examples])))),
    target: { data: labels, dims: [BATCH] },
  };
}

// For each symbol, the probability that the drawing is one.
function beliefs() {
  const logits = net.predict({ input: images([fitted(drawing)]) }).output.data;
  const odds = logits.map((x) => Math.exp(x - Math.max(...logits)));
  const total = odds.reduce((x, y) => x + y);
  return odds.map((x) => x / total);
}

function taught() {
  return symbols.filter((symbol) => symbol.examples.size);
}

// ---- The page ----

function addSymbol([letter, colour]) {
  const row = $("symbols").appendChild($("symbol").content.firstElementChild.cloneNode(true));
  const symbol = { row, examples: new Set() };
  row.style.setProperty("--accent", colour);
  row.querySelector(".add").textContent = `Add to ${letter}`;
  row.querySelector(".add").onclick = () => addExample(symbol, fitted(drawing));
  return symbol;
}

function addExample(symbol, example) {
  const button = Object.assign(document.createElement("button"), { title: "Remove this example" });
  const canvas = Object.assign(document.createElement("canvas"), { width: 80, height: 80 });
  button.append(canvas);
  button.onclick = () => {
    if (isTraining) return;
    symbol.examples.delete(example);
    button.remove();
    show();
  };
  symbol.examples.add(example);
  symbol.row.querySelector(".examples").prepend(button);
  paint(canvas, example, 0.06);
  setDrawing([]);
}

function setDrawing(strokes) {
  paint($("pad"), (drawing = strokes), 0.03);
  show();
}

function show() {
  const found = losses.length && drawing.length ? beliefs() : [];
  symbols.forEach(({ row, examples }, i) => {
    const belief = found.length && examples.size ? `${Math.round(100 * found[i])}%` : "";
    row.style.setProperty("--belief", belief || "0%");
    row.querySelector("output").textContent = belief;
    row.querySelector(".add").disabled = !drawing.length;
  });
  $("train").disabled = !net || isTraining || taught().length < 2;
  $("reset").disabled = isTraining;
  plot($("chart"));
}

function plot(canvas) {
  const pen = canvas.getContext("2d"), floor = canvas.height - 4;
  const dx = canvas.width / (Math.ceil(losses.length / STEPS) * STEPS - 1);
  const dy = (floor - 4) / Math.max(...losses);
  pen.reset();
  Object.assign(pen, { strokeStyle: COLOURS.A, fillStyle: `${COLOURS.A}28`, lineWidth: 4, lineJoin: "round" });
  losses.forEach((loss, i) => pen.lineTo(i * dx, floor - loss * dy));
  pen.stroke();
  pen.lineTo((losses.length - 1) * dx, floor);
  pen.lineTo(0, floor);
  pen.fill();
}

function say(text) {
  $("status").textContent = text;
}

// Pointer events serve mice, fingers and pens alike. Each pointer draws a stroke of its own.
const strokes = new Map();
$("pad").onpointerdown = (event) => {
  $("pad").setPointerCapture(event.pointerId);
  strokes.set(event.pointerId, []);
  drawing.push(strokes.get(event.pointerId));
  $("pad").onpointermove(event);
};
$("pad").onpointermove = ({ pointerId, offsetX, offsetY }) => {
  if (!strokes.has(pointerId)) return;
  strokes.get(pointerId).push([offsetX / $("pad").clientWidth, offsetY / $("pad").clientHeight]);
  setDrawing(drawing);
};
$("pad").onlostpointercapture = (event) => strokes.delete(event.pointerId);
$("clear").onclick = () => setDrawing([]);
$("train").onclick = train;
$("reset").onclick = startOver;

startOver().catch((error) => say(`The network did not load. Has export.py run? ${error.message}`));

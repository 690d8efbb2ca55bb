// Line plots of the last minutes, in SVG.

const COLOURS = ["#2a7de1", "#e8833a", "#2ca58d", "#b65fcf", "#d6455d", "#8a9a2b"];
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [260, 112, 34, 6, 96];
const LONGEST_GAP = 8; // seconds between points that are still joined
const GIB = 2 ** 30;

export const colourOf = (position) => COLOURS[position % COLOURS.length];

export function showPlots({ now, models, memory }) {
  const minutes = Math.min(Math.max(Math.ceil((now - (memory.plot[0]?.[0] ?? now)) / 60), 1), 10);
  const frame = { now, minutes };
  const column = (index, scale = 1) =>
    models.map((model, position) => ({
      colour: colourOf(position),
      points: model.plot.filter((point) => point[index] !== null).map((point) => [point[0], point[index] * scale]),
    }));
  draw("#decode", frame, column(1));
  draw("#prefill", frame, column(2));
  draw("#kv", frame, column(3, 100));
  const free = { colour: "#7d8590", points: memory.plot.map(([at, bytes]) => [at, bytes / GIB]) };
  draw("#memory", { ...frame, top: Math.ceil(memory.total_bytes / GIB), floor: memory.floor_bytes / GIB }, [free]);
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((step) => step * unit).find((top) => top >= value);
}

function draw(selector, { now, minutes, top, floor }, lines) {
  const recent = ({ points }) => points.filter(([at]) => now - at <= minutes * 60);
  top ??= roundedUp(Math.max(1, ...lines.flatMap(recent).map(([, value]) => value)));
  const x = (at) => (WIDTH - ((now - at) / (minutes * 60)) * (WIDTH - LEFT)).toFixed(1);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  for (const value of [0, top / 2, top]) {
    svg.append(shape("path", { class: "grid", d: `M${LEFT} ${y(value)}H${WIDTH}` }));
    svg.append(shape("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, short(value)));
  }
  svg.append(shape("text", { x: LEFT, y: HEIGHT - 2 }, `${minutes} min ago`));
  svg.append(shape("text", { x: WIDTH, y: HEIGHT - 2, "text-anchor": "end" }, "now"));
  if (floor) {
    svg.append(shape("path", { class: "floor", d: `M${LEFT} ${y(floor)}H${WIDTH}` }));
    svg.append(shape("text", { x: LEFT + 2, y: y(floor) - 4 }, `the guard's floor, ${short(floor)}`));
  }
  const current = [];
  for (const line of lines) {
    const points = recent(line);
    const steps = points.map(([at, value], n) => `${n && at - points[n - 1][0] < LONGEST_GAP ? "L" : "M"}${x(at)} ${y(value).toFixed(1)}`);
    if (steps.length) svg.append(shape("path", { class: "line", stroke: line.colour, d: steps.join("") }));
    if (points.length && now - points.at(-1)[0] < LONGEST_GAP) current.push(short(points.at(-1)[1]));
  }
  const figure = document.querySelector(selector);
  figure.querySelector("b").textContent = current.join(" | ");
  svg.setAttribute("aria-label", figure.querySelector("figcaption").textContent);
  figure.querySelector("svg")?.remove();
  figure.append(svg);
}
